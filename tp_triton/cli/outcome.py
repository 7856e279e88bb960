"""The outcome of one check, over all its calls and all ranks: as data, and as text."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.cli import text
from tp_triton.comm.agreement import exchange
from tp_triton.sharding import local
from tp_triton.trace import Collective, GemmChoice
from tp_triton.verification.rounding import Verdict

_LISTED = 20  # gradients, which is more than one block has


def by_result(calls: Iterable[dict[str, Verdict]]) -> dict[str, list[Verdict]]:
    found = defaultdict[str, list[Verdict]](list)
    for verdicts in calls:
        for name, verdict in verdicts.items():
            found[name].append(verdict)
    return found


def _badness(verdict: Verdict) -> tuple[bool, bool, float]:
    return not verdict.passed, verdict.missing, verdict.ours / (verdict.limit or 1)


def gather(
    mesh: DeviceMesh,
    verdicts: dict[str, list[Verdict]],
    ours: nn.Module,
    dense: nn.Module,
    gemms: list[GemmChoice],
    phases: dict[str, list[Collective]],
) -> dict[str, Any]:
    """A result can be wrong in one call alone, or on one rank alone, so each counts at its worst."""
    held = sum(local(parameter).numel() for parameter in ours.parameters())
    mine = verdicts, held, [gemm.backend for gemm in gemms]
    judged, weights, backends = zip(*exchange(mesh.get_group(), mine, "the check"))
    errors = {}
    for name in verdicts:
        found = [(call, Verdict(*each)) for theirs in judged for call, each in enumerate(theirs[name], 1)]
        worst = max((verdict for _, verdict in found), key=_badness)
        failed = sorted({call for call, verdict in found if not verdict.passed})
        errors[name] = worst._asdict() | {"passed": worst.passed, "failed_calls": failed}
    return {
        "passed": all(error["passed"] for error in errors.values()),
        "errors": errors,
        "weights": {"dense": sum(p.numel() for p in dense.parameters()), "ranks": list(weights)},
        "gemms": dict(Counter(backend for theirs in backends for backend in theirs)),
        "collectives": {phase: [event._asdict() for event in events] for phase, events in phases.items()},
    }


def _shown(errors: dict[str, Any]) -> dict[str, Any]:
    """Of a model's many gradients, those that fail, or else the one that comes nearest its limit."""
    passing = [what for what, error in errors.items() if what.endswith(".grad") and error["passed"]]
    if len(passing) <= _LISTED:
        return errors
    nearest = max(passing, key=lambda what: errors[what]["ours"] / errors[what]["limit"])
    rest = {what: error for what, error in errors.items() if what not in passing}
    return rest | {f"{nearest}, the worst of {len(passing)} that pass": errors[nearest]}


def _remark(error: dict[str, Any]) -> str:
    if error["passed"]:
        return "ok"
    return f"{'MISSING' if error['missing'] else 'MISMATCH'} in call {', '.join(map(str, error['failed_calls']))}"


def render(name: str, check: dict[str, Any]) -> str:
    errors = [
        (what, *(f"{error[side]:.1e}" for side in ("ours", "pytorch", "limit")), _remark(error))
        for what, error in _shown(check["errors"]).items()
    ]
    dense, held = check["weights"]["dense"], check["weights"]["ranks"]
    facts = [("weights", ", ".join(f"{count:,} ({count / dense:.0%})" for count in held) + f" of {dense:,}")]
    facts.append(("GEMMs", ", ".join(f"{count} by {backend}" for backend, count in check["gemms"].items()) or "none"))
    for phase, events in check["collectives"].items():
        sizes = defaultdict[str, list[int]](list)
        for event in events:
            sizes[event["kind"] + (" by peer memory" if event["transport"] == "peer" else "")].append(event["nbytes"])
        issued = [f"{len(each)} {kind} ({text.size(sum(each))} in all)" for kind, each in sizes.items()]
        facts.append((phase, ", ".join(issued) or "no collectives"))
    facts += [(key.replace("_", " "), repr(check[key])) for key in ("text", "dense_text") if key in check]
    header = ("error against float64", "ours", "PyTorch", "limit", "")
    title = f"{name} ({check['tokens']:,} token{'s' if check['tokens'] > 1 else ''})" if "tokens" in check else name
    return f"{title}\n{text.table([header, *errors], '<>>><')}\n{text.table(facts, '<<')}"
