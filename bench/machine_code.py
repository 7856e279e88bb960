"""Compiles the kernels that the default configurations launch, with no GPU, and holds their machine code to gates."""

import argparse
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import triton

import tp_triton as tp
from bench.common import launches, results, sass
from bench.common.results import Row
from tp_triton.compute.operands import LEAST_USES
from tp_triton.kernels.config import SMALL_BATCH, Card
from tp_triton.kernels.interpreter import INTERPRETED
from tp_triton.kernels.offline import CARDS, Launch, compiling_for
from tp_triton.kernels.tilings import defaults
from tp_triton.trace import GemmChoice

_GEMMS = ("gemm", "grouped", "grouped_gradient")
_COUNTED = ("HGMMA", "UTCHMMA", "HMMA", "UTMALDG", "UTMASTG", "LDGSTS", "MUFU", "LDGMC")


def compile_cases(card: Card, names: Iterable[str]) -> Iterator[tuple[Row, bytes]]:
    """A row and a cubin for each distinct kernel, under the first case that launches it."""
    cases, seen = launches.cases(), set()
    for name in names:
        if "multimem" in name and card.capability < 90:  # the instructions are Hopper's
            continue
        with compiling_for(card) as launched, tp.explain() as trace:
            cases[name]()
        choices = iter(trace.gemms)
        for number, launch in enumerate(launched):
            choice = next(choices) if launch.metadata.name in _GEMMS else None
            if launch.metadata.hash not in seen:
                seen.add(launch.metadata.hash)
                row = {"suite": "machine-code", "case": name, "file": f"{name}.{number}.{launch.metadata.name}.cubin"}
                yield row | _describe(launch, choice, card, name), launch.cubin


def _describe(launch: Launch, choice: GemmChoice | None, card: Card, case: str) -> Row:
    code, kernel = sass.disassemble(launch), launch.metadata.name
    gates = partial(code.faults, hopper=card.capability == 90, may_spill=card.capability >= 100)
    faults = gates()
    if kernel == "exchange" and card.capability == 90:
        faults += code.peer_faults(multicast="multimem" in case)
    if kernel == "combine" and "gpt-oss" not in case:  # its biases take narrow loads of each pick's expert and weight
        faults += code.pass_faults()
    if kernel == "finish" and case.startswith(("epilogue-pass", "elementwise")):
        faults += code.pass_faults()
    if choice and kernel != "gemm":
        p = choice.problem
        kernel += f" {p.layout} {p.epilogue}"
        if p.itemsize == 2 and p.aligned:
            faults += code.gathering_faults(card.capability == 90, bool(choice.config and choice.config.block_m >= 64))
    elif choice:
        p = choice.problem
        kernel += f" {p.layout} {p.epilogue}" + ("+gated" if p.ways > 1 else "")
        kernel += (f"+{len(p.widths)} outputs" if p.widths else "") + (f"+{len(p.depths)} terms" if p.depths else "")
        kernel += "+lora" if p.rank else ""
        large = p.m > SMALL_BATCH and p.itemsize == 2 and (p.aligned or p.m >= LEAST_USES)
        faults = gates(large_gemm=large, tf32=p.dtype == "tf32")
        if choice.config != (first := defaults(p, card, choice.sms)[0]):
            faults.append(f"fell back from {first}")
    opcodes = code.opcodes()
    return {
        "kernel": kernel,
        "config": str(choice.config) if choice else f"w{launch.metadata.num_warps}",
        "registers": code.registers,
        "spill_bytes": code.spill_bytes,
        "shared_bytes": code.shared_bytes,
        "instructions": len(code.instructions),
        "digest": zlib.crc32("\n".join(code.instructions).encode()),
        "opcodes": {name: opcodes[name] for name in _COUNTED if opcodes[name]},
        "faults": faults,
    }


def _table(rows: list[Row]) -> str:
    keys = ("case", "kernel", "config", "registers", "spill_bytes", "shared_bytes", "instructions")
    return results.table(
        (*keys, "of which", "gates"),
        (
            (
                *(row[key] for key in keys),
                " ".join(f"{count} {name}" for name, count in row["opcodes"].items()),
                "; ".join(row["faults"]) or "pass",
            )
            for row in rows
        ),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.machine_code", description=__doc__)
    parser.add_argument("--arch", choices=CARDS, default="sm90")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the .cubin files and the result file")
    names = list(launches.cases())
    parser.add_argument("--cases", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names))
    arguments = parser.parse_args()
    if INTERPRETED:
        parser.error("kernels cannot be compiled under TRITON_INTERPRET=1: unset it")
    document = results.new(arguments.arch, results.KERNELS)
    path = arguments.out / f"{arguments.arch}-triton-{triton.__version__}.json"
    arguments.out.mkdir(parents=True, exist_ok=True)
    for row, cubin in compile_cases(CARDS[arguments.arch], arguments.cases):
        (arguments.out / row["file"]).write_bytes(cubin)
        document["rows"].append(row)
    results.save(path, document)
    print(f"Compiled for {arguments.arch} by Triton {triton.__version__}; nothing was run.\n{_table(document['rows'])}")
    if broken := [row["file"] for row in document["rows"] if row["faults"]]:
        raise SystemExit(f"gates broken by {', '.join(broken)}")


if __name__ == "__main__":
    main()
