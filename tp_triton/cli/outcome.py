"""The outcome of one check, over all ranks: as data, and as text."""

from collections import defaultdict
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.cli import text
from tp_triton.comm.agreement import exchange
from tp_triton.nn.reference import Verdict
from tp_triton.sharding import local
from tp_triton.trace import Collective

_LISTED = 20  # gradients, which is more than one block has


def gather(
    mesh: DeviceMesh, verdicts: dict[str, Verdict], ours: nn.Module, dense: nn.Module, **phases: list[Collective]
) -> dict[str, Any]:
    """A replicated result can be wrong on one rank alone, so each counts at its worst."""
    held = sum(local(parameter).numel() for parameter in ours.parameters())
    everyone = exchange(mesh.get_group(), (verdicts, held), "the check")
    errors = {}
    for name in verdicts:
        worst = max((Verdict(*theirs[name]) for theirs, _ in everyone), key=lambda v: (not v.passed, v.ours))
        errors[name] = worst._asdict() | {"passed": worst.passed}
    return {
        "passed": all(error["passed"] for error in errors.values()),
        "errors": errors,
        "weights": {"dense": sum(p.numel() for p in dense.parameters()), "ranks": [held for _, held in everyone]},
        "collectives": {
            phase: [event._asdict() | {"transport": event.transport} for event in events]
            for phase, events in phases.items()
        },
    }


def _shown(errors: dict[str, Any]) -> dict[str, Any]:
    """Of a model's many gradients, those that fail, or else the one that comes nearest its limit."""
    passing = [what for what, error in errors.items() if what.endswith(".grad") and error["passed"]]
    if len(passing) <= _LISTED:
        return errors
    nearest = max(passing, key=lambda what: errors[what]["ours"] / errors[what]["limit"])
    rest = {what: error for what, error in errors.items() if what not in passing}
    return rest | {f"{nearest}, the worst of {len(passing)} that pass": errors[nearest]}


def render(name: str, check: dict[str, Any]) -> str:
    errors = [
        (
            what,
            *(f"{error[side]:.1e}" for side in ("ours", "pytorch", "limit")),
            "ok" if error["passed"] else "MISMATCH",
        )
        for what, error in _shown(check["errors"]).items()
    ]
    dense, held = check["weights"]["dense"], check["weights"]["ranks"]
    facts = [("weights", ", ".join(f"{count:,} ({count / dense:.0%})" for count in held) + f" of {dense:,}")]
    for phase, events in check["collectives"].items():
        sizes = defaultdict[str, list[int]](list)
        for event in events:
            sizes[event["kind"] + " by peer memory" * (event["transport"] == "peer")].append(event["nbytes"])
        issued = [f"{len(each)} {kind} ({text.size(sum(each))} in all)" for kind, each in sizes.items()]
        facts.append((phase, ", ".join(issued) or "no collectives"))
    facts += [(key.replace("_", " "), repr(check[key])) for key in ("text", "dense_text") if key in check]
    header = ("error against float64", "ours", "PyTorch", "limit", "")
    return f"{name}\n{text.table([header, *errors], '<>>><')}\n{text.table(facts, '<<')}"
