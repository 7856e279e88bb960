"""The real compiler, with no GPU. It cannot share a process with the interpreter, so it runs in a worker."""

import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import tp_triton as tp
from bench import machine_code
from bench.common import launches, link, sass
from bench.common.shapes import HEADLINE, LLAMA_8B, LLAMA_70B
from tests.support.commands import ROOT, python
from tests.support.helpers import carved_out
from tp_triton.compute.backend import TRITON
from tp_triton.compute.matmul import PLAIN, matmul
from tp_triton.kernels.activation import ACTIVATIONS
from tp_triton.kernels.config import Config, Problem
from tp_triton.kernels.epilogue import Epilogue
from tp_triton.kernels.launch import describe, launch_finish, launch_gemm
from tp_triton.kernels.offline import CARDS, compiling_for
from tp_triton.kernels.tilings import defaults, worth_timing
from tp_triton.schedule import profiles, tables

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def compiler():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, {"TRITON_INTERPRET": "0"}):
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def rows_for(card, names):
    return [row for row, _ in machine_code.compile_cases(card, names)]


@pytest.mark.oldest
def test_sm90_kernels_pass_the_gates_and_are_those_whose_figures_are_published(tmp_path):
    printed = python("-m", "bench.machine_code", "--arch", "sm90", "--out", tmp_path)
    rows = json.loads((file := next(tmp_path.glob("*.json"))).read_text())["rows"]
    if (published := ROOT / "bench/results/compiler" / file.name).exists():  # there is one for each Triton
        pinned = {row["file"]: row["digest"] for row in json.loads(published.read_text())["rows"]}
        assert {row["file"]: row["digest"] for row in rows} == pinned, "renew bench/results if the change is meant"
    assert all((tmp_path / row["file"]).read_bytes().startswith(b"\x7fELF") for row in rows)
    assert all(row["file"].split(".")[0] in printed and not row["spill_bytes"] for row in rows)
    by_tma = {row["kernel"] for row in rows if {"HGMMA", "UTMALDG", "UTMASTG"} <= set(row["opcodes"])}
    forms = [f"{form}{gated}" for form in ("NT {}", "NT {}+save", "NN d{}") for gated in ("", "+gated")]
    wanted = [form.format(activation) for form in forms for activation in ACTIVATIONS]
    assert by_tma >= {f"gemm {name}" for name in (*wanted, "NT none", "NN none", "TN none")}
    assert by_tma >= {"gemm NT none+3 outputs", "gemm NN none+3 terms", "gemm NN none+2 terms"}
    with_lora = ("NT none+3 outputs", "NT silu+save+gated", "NT none", "NN dsilu+gated", "NN none+3 terms")
    assert by_tma >= {f"gemm {name}+lora" for name in with_lora}
    by_wgmma = {row["kernel"] for row in rows if {"HGMMA", "LDGSTS"} <= set(row["opcodes"])}
    grouped = (
        "grouped NT silu+save",
        "grouped NT none",
        "grouped NN dsilu",
        "grouped NN none",
        "grouped_gradient TN none",
    )
    assert by_wgmma >= {f"{name} in {count} groups" for name in grouped for count in (8, 128)}
    assert {"pack", "masked", "sort", "combine"} <= {row["kernel"] for row in rows}
    others = {"finish", "norm", "norm_backward", "norm_sums", "dropout", "rotary", "loss_statistics", "loss_gradient"}
    assert others | {"rotary_tables"} <= {row["kernel"] for row in rows}
    assert ["LDGMC" in row["opcodes"] for row in rows if row["kernel"] == "exchange"] == [True] * 3 + [False] * 3


def peer_kernel():
    with compiling_for(CARDS["sm90"]) as launched:
        launches.cases()["peer-multimem"]()
    return sass.disassemble(launched[0])


def test_each_gate_of_the_peer_kernel_can_fail(compiler):
    code = compiler(peer_kernel)

    def faults(old, new, nth=0):
        place = [place for place, text in enumerate(code.instructions) if old in text][nth]
        lines = [
            text.replace(old, new) if at == place or nth == -1 else text for at, text in enumerate(code.instructions)
        ]
        return code._replace(instructions=lines).peer_faults(True)

    assert code.peer_faults(True) == [] and code._replace(registers=65).peer_faults(True) == ["too many registers"]
    for old, count in (("MEMBAR.SC.SYS", 4), ("MEMBAR.ALL.SYS", 2), ("CCTL.IVALL", 6), ("BAR.SYNC", 1)):
        assert all(faults(old, "NOP", nth) == ["fences out of order"] for nth in range(count))
    assert faults("EXCH.64.STRONG.SYS", "EXCH.64.STRONG.GPU") == ["fences out of order"]
    assert faults("LDG.E.128", "LDG.E.64") == ["accesses under 16 bytes"]
    assert "no multimem" in faults("F32ADD", "ADD", -1)


@pytest.mark.parametrize("arch", ["sm80", "sm89", "sm100", "sm120"])
def test_other_cards_take_their_first_configuration_and_pass_their_gates(compiler, arch):
    gated = "gated-silu-training" if arch in ("sm80", "sm89") else "gated-silu-inference"
    peer = ["peer-multimem", "peer-loads-and-stores"] * (arch in ("sm80", "sm100"))
    experts = ["experts-mixtral"] * (arch in ("sm80", "sm89"))
    rows = compiler(
        rows_for, CARDS[arch], ["gelu-training", gated, *experts, *["gated-silu-64-tokens"] * (arch != "sm89"), *peer]
    )
    assert len(rows) >= 8
    assert [row for row in rows if row["faults"] or row["shared_bytes"] > CARDS[arch].shared_memory] == []


def shared_memory(card, config, dtype):
    """The compiler's, and our estimate."""
    a = launches.meta(256, 256, dtype=dtype)
    with compiling_for(card) as launched:
        launch_gemm(a, a.T, a, PLAIN, None, problem := describe(a, a.T, PLAIN), config, card.sms)
    return launched[0].metadata.shared, config.shared_bytes(problem, card)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("arch", "rows", "dtype", "buffers"),
    [
        *((arch, 64, torch.bfloat16, 3) for arch in ("sm80", "sm89", "sm120")),
        *((arch, 64, torch.bfloat16, 4) for arch in ("sm90", "sm100")),
        ("sm90", 32, torch.bfloat16, 3),
        ("sm90", 64, torch.float32, 3),
    ],
)
def test_four_stages_take_as_much_shared_memory_as_we_count(compiler, arch, rows, dtype, buffers):
    compiled, counted = compiler(shared_memory, CARDS[arch], Config(rows, 64, 32, 4, 4), dtype)
    assert counted == buffers * (rows + 64) * 32 * dtype.itemsize
    assert 0 <= compiled - counted <= 64  # Blackwell's barriers


def test_a_card_with_99_kib_gets_two_blocks_of_four_stages():
    card = CARDS["sm89"]
    config = defaults(Problem(8192, 4096, 8192, "bfloat16", "NT"), card, card.sms)[0]
    assert str(config) == "128x128x32 w4 s4 e4 x2"


def test_the_a100_gets_three_buffers_forward_and_backward():
    card = CARDS["sm80"]
    for layout, epilogue in [("NT", "none"), ("NN", "none"), ("NN", "dsilu+gated"), ("TN", "none")]:
        problem = Problem(8192, 4096, 8192, "bfloat16", layout, epilogue)
        assert defaults(problem, card, card.sms)[0].buffers(problem, card) == 3, problem


@pytest.mark.parametrize("arch", ["sm80", "sm120"])
def test_the_defaults_for_65_to_256_tokens_pass_the_gates_on_cards_without_wgmma(compiler, arch):
    rows = compiler(rows_for, CARDS[arch], ["gated-silu-256-tokens", "qkv-128-tokens"])
    assert any(row["kernel"] == "gemm NT none+3 outputs" and "split" in row["config"] for row in rows)
    assert [row for row in rows if row["faults"]] == []


def specialised_code(form):
    """Of the first warp-specialised candidate for a GEMM on the B200."""
    card, a = CARDS["sm100"], launches.meta(4096, 4096)
    b, epilogue, b_up = {
        "plain": (a.T, PLAIN, None),
        "gelu": (a.T, Epilogue("gelu", a[0], pre=a), None),
        "swiglu": (a.T, Epilogue("silu", pre=a, up=a), a.T),
        "swiglu backward": (a, Epilogue("silu", pre=a, up=a, backward=True, d_up=a, hidden=a), None),
    }[form]
    problem = describe(a, b, epilogue, b_up)
    config = next(config for config in worth_timing(problem, card, card.sms) if config.warp_specialize)
    with compiling_for(card) as launched:
        launch_gemm(a, b, a, epilogue, b_up, problem, config, card.sms)
    return launched[0].metadata.num_warps - config.warps, sass.disassemble(launched[0])


@pytest.mark.skipif(not CARDS["sm100"].specialises_warps, reason="needs Triton 3.8")
@pytest.mark.parametrize("form", ["plain", "gelu", "swiglu", "swiglu backward"])
def test_blackwells_warp_specialised_candidate_passes_the_gates(compiler, form):
    more_warps, code = compiler(specialised_code, form)
    assert more_warps == 4 and {"USETMAXREG", "UTCHMMA", "UTMALDG", "UTMASTG"} <= set(code.opcodes())
    assert code.faults(hopper=False) == []


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("version", ["3.6.0", "3.8.0", "3.10.0+git1234"])
def test_only_sm100_with_triton_3_8_specialises_warps_and_never_by_default(arch, version):
    card, problem = CARDS[arch], Problem(8192, 4096, 8192, "bfloat16", "NT")
    stored = Config(128, 64, 32, 8, 3, tma=True, warp_specialize=True)
    with mock.patch("triton.__version__", version):
        offered = any(config.warp_specialize for config in worth_timing(problem, card, card.sms))
        assert offered == stored.fits(problem, card) == (arch == "sm100" and version != "3.6.0")
        assert not any(config.warp_specialize for config in defaults(problem, card, card.sms))


def finish_faults(width, pitch):
    product = launches.meta(8192, pitch)[:, :width]
    with compiling_for(CARDS["sm90"]) as launched:
        launch_finish(product[None], None, product, Epilogue("relu"), product.dtype)
    return sass.disassemble(launched[0]).pass_faults()


def test_the_epilogue_pass_moves_whole_vectors_where_rows_start_on_16_bytes(compiler):
    assert compiler(finish_faults, 4104, 4104) == []
    assert compiler(finish_faults, 4779, 4784) == ["accesses under 16 bytes"]  # in the last tile of each row
    assert compiler(finish_faults, 4779, 4779) == ["no 16-byte accesses", "accesses under 16 bytes"]


def stores_of_swiglu(in_place):
    products, out = launches.meta(2, 1, 8192, 4096), launches.meta(8192, 4096)
    pre, up = products[:, 0] if in_place else launches.meta(2, 8192, 4096)
    with compiling_for(CARDS["sm90"]) as launched:
        launch_finish(*products, out, Epilogue("silu", pre=pre, up=up), out.dtype)
    return sass.disassemble(launched[0]).opcodes()["STG"]


def test_products_that_are_in_their_place_are_not_written_again(compiler):
    assert compiler(stores_of_swiglu, False) == 3 * compiler(stores_of_swiglu, True) > 0


def gemms_of(case):
    with compiling_for(CARDS["sm90"]), tp.explain() as trace:
        launches.cases()[case]()
    return {
        (gemm.problem.aligned, gemm.config.tma, gemm.config.block_m, gemm.config.block_n * gemm.problem.ways)
        for gemm in trace.gemms
    }


@pytest.mark.parametrize("case", ["gated-silu-4779-wide", "head-25129-rows", "head-and-loss-25129-rows"])
def test_odd_sizes_use_tma_and_full_tiles_in_every_gemm(compiler, case):
    assert compiler(gemms_of, case) == {(True, True, 128, 256)}


@pytest.mark.parametrize("shared_memory", [101376, 65536])
def test_fp32_swiglu_fits_small_cards(compiler, shared_memory):
    rows = compiler(rows_for, CARDS["sm89"]._replace(shared_memory=shared_memory), ["gated-silu-fp32"])
    assert {"gemm NT silu+save+gated", "gemm NN dsilu+gated"} <= {row["kernel"] for row in rows}
    assert [row for row in rows if row["faults"] or row["shared_bytes"] > shared_memory] == []


def code_of(case):
    with compiling_for(CARDS["sm90"]) as launched:
        launches.cases()[case]()
    return sass.disassemble(launched[0])


@pytest.mark.oldest
def test_tf32_is_used_when_torch_allows_it_and_is_rounded(compiler):
    code = compiler(code_of, "gelu-tf32")
    # Each of 128 threads holds 16 elements of either 64 x 32 operand, and adds half a step to those that are not NaN.
    assert sum(bool(re.match(r"(VIADD|IADD3) .*, 0x1000\b", text)) for text in code.instructions) >= 32
    assert sum(text.startswith(("FSETP.NAN", "FSETP.NUM")) for text in code.instructions) >= 32
    assert code.faults(hopper=True, tf32=True) == []
    assert code.faults(hopper=True) == ["TF32 that torch does not allow"]


def test_gelu_keeps_nan_through_its_minimum_and_maximum(compiler):
    assert any(text.startswith("FMNMX.NAN") for text in compiler(code_of, "gelu-inference").instructions)


@triton.jit
def careless(a, b, out, steps, FAULT: tl.constexpr):
    SIDE: tl.constexpr = 128 if FAULT == "spills" else 64
    rows, depths = tl.arange(0, SIDE), tl.arange(0, 64)
    acc = tl.zeros((SIDE, SIDE), tl.float32)
    for step in range(steps):
        left = tl.load(a + step * 64 * SIDE + rows[:, None] * 64 + depths[None, :])
        right = tl.load(b + step * 64 * SIDE + rows[None, :] * 64 + depths[:, None])
        acc = tl.dot(left, right, acc)
    tl.store(out + rows[:, None] * SIDE + rows[None, :], tl.maximum(acc, 0.0))


def careless_faults(fault):
    with compiling_for(CARDS["sm90"]) as launched:
        careless[(1,)](launches.meta(1), launches.meta(1), launches.meta(1), 5, fault, num_stages=2, maxnreg=128)
    return sass.disassemble(launched[0]).faults(hopper=True, large_gemm=True)


def test_the_gates_can_fail(compiler):
    gathering = compiler(code_of, "elementwise").gathering_faults(hopper=True, wide=False)
    assert gathering == ["no asynchronous 16-byte loads"]
    everywhere = ["no TMA load", "a minimum or maximum that drops NaN"]
    assert compiler(careless_faults, "none") == everywhere
    assert compiler(careless_faults, "spills") == ["spills", "serialised wgmma", *everywhere]


def faults_when_memory_is_misjudged():
    with mock.patch("tp_triton.kernels.config.Config.fits", return_value=True):
        return rows_for(CARDS["sm90"]._replace(shared_memory=200_000), ["gelu-inference"])[0]["faults"]


def test_a_fallback_breaks_the_gate(compiler):
    assert compiler(faults_when_memory_is_misjudged) == ["fell back from 128x256x64 w8 s4 e4 tma"]


def grids(card, folder):
    """Kernels and their blocks, by SMs spared and carved out. The shapes are those of few and cheap kernels."""
    a, b, x, weight = launches.meta(16, 8192), launches.meta(65536, 8192).T, launches.meta(8192, 64), launches.meta(64)
    tuned, found = tables.Tuned(Config(16, 16, 16, 2, 1, split_k=2, blocks_per_sm=4)), {}
    with mock.patch.dict(os.environ, TP_TRITON_CACHE=folder):
        problem = describe(a, b[:, :32768], PLAIN)
        tables.store({tables.gemm_key(card, problem, sms): tuned for sms in (card.sms, 1)})
        for spare_sms, carveout in [(0, 0), (16, 0), (0, 8), (16, 8)]:
            with compiling_for(card) as launched, carved_out(carveout):
                for n in (65536, 32768):
                    matmul(a, b[:, :n], launches.meta(16, n), spare_sms=spare_sms)
                TRITON.norm_backward(x, x, weight, None, x, (), 1e-5, False, spare_sms)
            found[spare_sms + carveout] = [(launch.metadata.name, launch.blocks) for launch in launched]
    tables.loaded.cache_clear()
    return found


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_grids_leave_the_links_sms_and_the_carve_out_free(compiler, card, tmp_path):
    found, names = compiler(grids, card, str(tmp_path)), ["gemm", "gemm", "finish", "norm_backward"]
    each = 2 if card.shared_memory > 2**17 else 1  # the smaller cards' default is a tiling of one block an SM
    assert found.pop(0) == list(zip(names, [each * card.sms, 4 * card.sms, 256, min(256, 2 * card.sms)]))
    assert found == {free: [(name, card.sms - free) for name in names] for free in (16, 8, 24)}


def large_gemm_beside_a_transfer(card, dtype):
    a = launches.meta(8192, 8192, dtype=dtype)
    with compiling_for(card) as launched, tp.explain() as trace:
        matmul(a, a.T, a, spare_sms=16)
    assert trace.gemms[0].config == defaults(trace.gemms[0].problem, card, card.sms - 16)[0]
    return launched[0].blocks, sass.disassemble(launched[0]).spill_bytes


@pytest.mark.parametrize(("arch", "dtype"), [*((arch, torch.bfloat16) for arch in CARDS), ("sm90", torch.float32)])
def test_the_default_beside_a_transfer_compiles_without_spills(compiler, arch, dtype):
    assert compiler(large_gemm_beside_a_transfer, CARDS[arch], dtype) == (CARDS[arch].sms - 16, 0)


def gated_spills(card, tokens, spare_sms):
    a, weight, out = launches.meta(tokens, 8192), launches.meta(3584, 8192).T, launches.meta(tokens, 3584)
    with compiling_for(card) as launched:
        matmul(a, weight, out, Epilogue("silu", pre=out, up=out), weight, spare_sms)
    return [sass.disassemble(launch).spill_bytes for launch in launched]


def test_the_a100s_widest_gated_tile_spills_neither_whole_nor_split(compiler):
    assert compiler(gated_spills, CARDS["sm80"], 8192, 16) == [0]
    assert compiler(gated_spills, CARDS["sm80"], 256, 0) == [0, 0]


def specialisations(shape, counts):
    keys = set()
    with triton.knobs.runtime.scope(), compiling_for(CARDS["sm90"]._replace(name="never compiled for")):
        triton.knobs.runtime.jit_cache_hook = lambda key, **_: keys.add(key) or True  # true skips the compiler
        for tokens in counts:
            launches.run("mlp", shape, tokens, train=True)
    return keys


@pytest.mark.parametrize("shape", [HEADLINE, LLAMA_70B, LLAMA_8B], ids=lambda shape: shape.name)
def test_token_counts_cause_few_compilations(compiler, shape):
    # Choices change only at whole tiles of rows or of K, and Triton would tell apart 1 and the multiples of 16.
    counts = [count for count in range(1, 4097) if count <= 65 or count % 64 in (0, 1)]
    assert 6 <= len(compiler(specialisations, shape, counts)) <= 30


def link_code(kind, capped, ring):
    whole, part = launches.meta(8192, 8192), launches.meta(1024, 8192)
    ends = {"all_reduce": (whole, whole), "all_gather": (whole, part), "reduce_scatter": (part, whole)}[kind]
    with compiling_for(CARDS["sm90"]) as launched:
        link.EmulatedLink(8, profiles.preset("nvlink", 8), ring=ring).send(kind, *ends, capped)
    return launched[0].blocks, launched[0].metadata.num_ctas, sass.disassemble(launched[0])


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("kind", "capped", "ring", "sms", "cluster"),
    [
        ("all_reduce", True, False, 16, 1),
        ("all_gather", True, False, 16, 1),
        ("all_reduce", False, False, 16, 4),
        ("all_reduce", False, True, 24, 4),
        ("all_gather", False, False, 24, 4),
        ("reduce_scatter", False, False, 24, 4),
    ],
)
def test_the_emulated_link_fills_its_sms_and_watches_the_clock(compiler, kind, capped, ring, sms, cluster):
    programs, blocks_each, code = compiler(link_code, kind, capped, ring)
    assert (programs * blocks_each, blocks_each) == (sms, cluster) and code.faults(hopper=True) == []
    assert code.registers * 32 * link.WARPS > 65536 - 8192  # the smallest GEMM block needs 8192
    assert all(any(part in text for text in code.instructions) for part in ("LDG.E.128", "STG.E.128", "GLOBALTIMER"))
