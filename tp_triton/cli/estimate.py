"""Model whether to shard a transformer layer, and how far: its memory, traffic and time. Needs no GPU."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tp_triton.cli import text
from tp_triton.cli.arguments import MAX_RANKS, MAX_TOKENS, add_sizes, add_transport, count, shard_of
from tp_triton.kernels.barrier import MAX_RANKS as MAX_PEERS
from tp_triton.kernels.config import cdiv
from tp_triton.models.sizes import ExpertSizes, LatentSizes
from tp_triton.schedule import cards, profiles, transports
from tp_triton.schedule.cards import CARDS
from tp_triton.schedule.profiles import LINKS, Profile
from tp_triton.tuning.estimates import backward, bytes_per_layer, forward, logits_bytes, memory

_RATES = (0.001, 100_000)  # gigabytes a second
_COLUMNS = 72


def _rate(given: str) -> float:
    with suppress(ValueError):
        if _RATES[0] <= float(given) <= _RATES[1]:
            return float(given)
    raise ArgumentTypeError(f"must be from {_RATES[0]} to {_RATES[1]} gigabytes a second, not {given!r}")


def add_arguments(parser: ArgumentParser) -> None:
    add_sizes(parser)
    parser.add_argument(
        "--tokens", type=count(MAX_TOKENS), default=8192, metavar="M", help="batch times sequence (default: 8192)"
    )
    parser.add_argument("--tp", type=count(MAX_RANKS), default=8, metavar="T", help="ranks (default: 8)")
    parser.add_argument("--card", type=str.lower, choices=CARDS, default=cards.DEFAULT, help="the GPU (default: h100)")
    link = parser.add_mutually_exclusive_group()
    assumed = f"pcie is otherwise {LINKS['pcie'][0]:g} GB/s, and infiniband {LINKS['infiniband'][0]:g}"
    link.add_argument("--link", choices=LINKS, help=f"default: the card's own, by public timings. {assumed}")
    link.add_argument(
        "--link-gbps", type=_rate, metavar="G", help="the link's rate in gigaBYTES a second, not gigabits"
    )
    add_transport(parser, "peer is our own all-reduce, and auto the faster for each message (default: nccl)", "nccl")


def run(arguments: Namespace) -> dict[str, Any]:
    shard, tokens = shard_of(arguments, arguments.tp), arguments.tokens
    card, known = arguments.card, CARDS[arguments.card]
    preset = arguments.link or ("nvlink" if arguments.link_gbps else known.link)  # of a bare rate, only its latency
    timed = preset == known.link and arguments.link_gbps is None
    gbps = arguments.link_gbps or (known.link_gbps if timed else LINKS[preset][0])

    transport, multicast = arguments.transport, timed and preset == "nvlink" and known.capability >= 90
    if transport != "nccl" and (preset == "infiniband" or shard.ranks > MAX_PEERS):
        raise ValueError(f"peer memory joins up to {MAX_PEERS} ranks on one host: use --transport nccl")

    def profile(ranks: int) -> Profile:
        if arguments.link_gbps is None:
            plain = profiles.preset(preset, ranks, card)
        else:
            plain = profiles.on_card(
                profiles.flat_link(gbps, LINKS[preset][1], ranks, f"a ring at {gbps:g} GB/s"), card
            )
        if transport == "nccl":
            return plain
        both = replace(plain, peer=transports.assumed_peer(plain, multicast))
        return transports.in_use(both, transport, transports.settings()[1])

    scaling = []
    for ranks in sorted({shard.ranks, *(2**power for power in range(max(8, shard.ranks).bit_length()))}):
        other = shard._replace(ranks=ranks, sequence_parallel=arguments.sequence_parallel and ranks > 1)
        time = forward(other, tokens, profile(ranks))["overlapped_ms"]
        scaling.append({"tp": ranks, "forward_ms": time, "memory_bytes": memory(other, tokens)})
    modelled, sent, warnings = forward(shard, tokens, profile(shard.ranks)), bytes_per_layer(shard, tokens), []
    if modelled["link_ms"] > modelled["compute_ms"]:
        warnings.append(
            f"the link dominates: forward, it takes {modelled['link_ms']:.3g} ms against {modelled['compute_ms']:.3g} "
            "ms of compute, which no overlap can hide. Use fewer ranks, keep them within one node, and use FSDP2 or "
            "pipelining across nodes."
        )
    if min(modelled["serial_ms"], modelled["overlapped_ms"]) > 1.1 * (modelled["compute_ms"] + modelled["link_ms"]):
        warnings.append(
            "the host takes longer to launch this layer than the GPU takes to run it, so the totals exceed compute "
            "and link together. Use more tokens, or a CUDA graph."
        )
    if idle := shard.ranks - cdiv(shard.sizes.heads, cdiv(shard.sizes.heads, shard.ranks)):
        warnings.append(f"{shard.sizes.heads} heads leave {idle} of the {shard.ranks} ranks idle in attention.")
    if shard.sizes.dropout and "block" in shard.layers():
        warnings.append("in training mode, dropout makes o_proj and the MLP two pipelines, which hide less than shown.")
    if shard.sizes.experts:
        warnings.append("this assumes that tokens are routed evenly, and that every layer has experts.")
    if timed and card == "l40s":
        warnings.append(
            "the L40S machine that was timed is very slow beyond 2 ranks, and may be faulty: 1.4 GB/s on 8. "
            "Give your own link's rate with --link-gbps."
        )
    if timed and shard.ranks > 8:
        warnings.append(f"the link was timed on up to 8 ranks of one host, and is taken to join all {shard.ranks}.")
    peer = profile(shard.ranks).peer
    if transport == "peer" and shard.ranks > 1 and modelled["transports"][-1] != "peer":
        warnings.append(f"the messages do not fit the peer buffer, so they go by NCCL: raise {transports.BUFFER}.")
    if peer and multicast and (card, shard.ranks) == ("h100", 8):
        newer = forward(shard, tokens, transports.on_newer_nccl(profile(8)))
        modelled["newer_nccl"] = {name: newer[name] for name in ("serial_ms", "overlapped_ms")}
    logits = {"logits": logits_bytes(shard, tokens, arguments.fused_loss)} if shard.sizes.vocab else {}
    return {
        "sizes": {
            name: own._asdict() if isinstance(own, ExpertSizes | LatentSizes) else own
            for name, own in shard.sizes._asdict().items()
        },
        "tokens": tokens,
        "tp": shard.ranks,
        "dtype": arguments.dtype,
        **({"lora": shard.lora._asdict()} if shard.lora else {}),
        "card": card,
        "link": profile(shard.ranks).source + (f"; {peer.source}" if peer else ""),
        "transport": transport,
        "link_gbps": gbps,
        "bytes_per_layer": sent,
        "wire_ms": sent / gbps / 1e6,
        "memory_bytes": memory(shard, tokens) | logits,
        "modelled": modelled,
        "modelled_backward": backward(shard, tokens, profile(shard.ranks)),
        "scaling": scaling,
        "warnings": warnings,
    }


def _timeline(spans: list[dict[str, Any]]) -> str:
    """Each column shows the number of the chunk that holds the stream, or `#` for work on all the tokens."""
    end, streams = max(span["end_us"] for span in spans), {stream: ["."] * _COLUMNS for stream in ("compute", "link")}
    for span in spans:
        start = min(round(span["start_us"] / end * _COLUMNS), _COLUMNS - 1)
        stop = max(round(span["end_us"] / end * _COLUMNS), start + 1)
        streams[span["stream"]][start:stop] = ("#" if span["chunk"] < 0 else str(span["chunk"])) * (stop - start)
    rows = [(stream, "".join(cells)) for stream, cells in streams.items()]
    return text.table([*rows, ("", "0" + f"{end / 1e3:.3g} ms".rjust(_COLUMNS - 1))], "<<")


def render(report: dict[str, Any]) -> str:
    sizes, held, time, sent = report["sizes"], report["memory_bytes"], report["modelled"], report["bytes_per_layer"]
    facts = [
        ("weights a rank", f"{text.size(held['layer_weights'])} a layer"),
        ("saved for backward", f"{text.size(held['layer_saved'])} a layer and rank"),
        ("bytes a layer", f"{sent:,} ({text.size(sent)}) sent by each rank, forward and backward"),
        ("wire time", f"{report['wire_ms']:.3g} ms at the nominal {report['link_gbps']:g} GB/s"),
    ]
    if sizes["layers"] > 1:
        facts.insert(1, ("", f"{text.size(held['model_weights'])} for {sizes['layers']} layers and one embedding"))
    if lora := report.get("lora"):
        adapters = f"{text.size(held['layer_adapters'])} a layer: rank {lora['rank']} in fp32, on frozen weights"
        facts.insert(-3, ("LoRA's factors", adapters))
    if "logits" in held:
        facts.insert(-2, ("logits in training", f"{text.size(held['logits'])} at a time on a rank"))
    back = report["modelled_backward"]

    def gain(ms: float, over_ms: float) -> str:
        return f"{ms:.3g} ms ({over_ms / ms:.2f}x)"

    plain, ours = ("without overlap", "with overlap")
    if report["transport"] != "nccl":
        plain, ours = "one chunk on NCCL", "with peer memory"
    times = [
        ("compute alone", f"{time['compute_ms']:.3g} ms"),
        ("link alone", f"{time['link_ms']:.3g} ms"),
        (plain, f"{time['serial_ms']:.3g} ms"),
        (ours, gain(time["overlapped_ms"], time["serial_ms"])),
        ("backward, without", f"{back['serial_ms']:.3g} ms"),
        ("backward, with", gain(back["overlapped_ms"], back["serial_ms"])),
    ]
    if newer := time.get("newer_nccl"):
        lead = f"{newer['serial_ms'] / time['overlapped_ms']:.2f}x"
        times.insert(4, ("one chunk on a newer NCCL", f"{newer['serial_ms']:.3g} ms, over which that is {lead}"))
    scaling: list[Any] = [("ranks", "weights a layer", "saved a layer", "forward, ms", "over one GPU")]
    for row in report["scaling"]:
        nbytes = [text.size(row["memory_bytes"][name]) for name in ("layer_weights", "layer_saved")]
        gain = report["scaling"][0]["forward_ms"] / row["forward_ms"]
        scaling.append((row["tp"], *nbytes, f"{row['forward_ms']:.3g}", f"{gain:.2f}x"))
    inner = f"intermediate {sizes['intermediate']}"
    if experts := sizes["experts"]:
        inner = f"{experts['top_k']} of {experts['number']} experts {sizes['intermediate']} wide"
    parts = [
        f"Hidden {sizes['hidden']}, {inner}, {sizes['heads']} heads, {report['tokens']} "
        f"tokens in {report['dtype']}, on {report['tp']} ranks\n{text.table(facts, '<<')}",
        f"Modelled, not measured: a layer without the attention core, forward first\n"
        f"({CARDS[report['card']].label} cards; {report['link']})\n" + text.table(times, "<<"),
        f"Modelled schedule from o_proj on, with the {time['ops'][-1]} in chunks of {time['chunks']} tokens\n"
        + _timeline(time["timeline"]),
        f"Modelled on this link at other rank counts\n{text.table(scaling, '>>>>>')}",
    ]
    return "\n\n".join(parts + [f"Warning: {warning}" for warning in report["warnings"]])
