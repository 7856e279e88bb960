"""Where a sharded model first parts from the dense one, and the likely cause."""

import traceback
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tp_triton.comm.agreement import describe
from tp_triton.models.attention import OutProjection, ShardedAttention
from tp_triton.models.layer import BlockLayer
from tp_triton.models.mlp import FusedMLP
from tp_triton.models.plan import join
from tp_triton.models.roles import role_of
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.sharding import local
from tp_triton.verification import runner, sharding
from tp_triton.verification.ranks import Ranks

Call = tuple[str, int]  # a module's name, and how many of its calls had ended before
_ATTENTION = (
    "Its forward does not treat the heads as the plan says. Check `interleaved`, and that `counts` names every "
    "attribute that holds a head count or the width of all heads."
)
_FUSED = (
    "Its forward is not out(activation(first(x)) * up(x)) as the plan has it. Check the activation and which layer it "
    "applies to, or say inline=True to keep the module's own forward."
)
_PARTIAL = (
    "It is replicated, but a rank applies it only to its own heads or features, and nothing sums the ranks' "
    "gradients. Give the module around it the style 'attention', and list it in 'head_norms', 'wide_norms' or "
    "'per_head'."
)
_UNSUMMED = (
    "After it, a full tensor meets a rank's own heads or features, as in a product or a mask, and nothing sums the "
    "ranks' gradients for that tensor. Leave that part out of the plan, or name it in attention's 'gates' or 'biases'."
)


def of_failure(ours: nn.Module, error: Exception) -> tuple[str, str]:
    """The innermost module that was running, and the cause."""
    names = {id(module): name for name, module in ours.named_modules()}
    selves = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    name = next((names[each] for each in reversed(selves) if each in names), "")
    hint = "It takes a rank's own features for all of them, or the reverse: every 'column' needs its 'row'."
    return name, f"It raises {describe(error)}. {_ATTENTION if _attends(ours, name) else hint}"


def _attends(ours: nn.Module, name: str) -> bool:
    around = ours.get_submodule(name.rpartition(".")[0])
    return _is_attention(ours.get_submodule(name)) or _is_attention(around)


def _is_attention(module: nn.Module) -> bool:
    return isinstance(module, OutProjection) or role_of(module, ShardedAttention) is not None


def _watched(ours: nn.Module) -> list[str]:
    """A hook on a fused module's part would unfuse it, and hide the fault."""
    hidden = set()
    for name, module in ours.named_modules():
        if role_of(module, BlockLayer):
            hidden |= {inner for inner, _ in module.named_modules(prefix=name)} - {name}
        elif role := role_of(module, FusedMLP):
            style = role.style
            parts = (style.first, style.up, style.out, style.activation, *style.dropout, *style.then)
            hidden |= {join(name, part) for key in parts if key for part in (key, key.partition(".")[0])}
    return [name for name, _ in ours.named_modules() if name not in hidden]


@torch.no_grad()
def _outputs(model: nn.Module, names: list[str], run: Callable[[nn.Module], Any]) -> dict[Call, dict[str, Tensor]]:
    found, calls = {}, Counter[str]()

    def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
        found[name, calls[name]] = {key: y.clone() for key, y in runner.tensors_of(output).items()}
        calls[name] += 1

    hooks = [model.get_submodule(name).register_forward_hook(partial(record, name)) for name in names]
    run(model)
    for hook in hooks:
        hook.remove()
    return found


def of_mismatch(ours: nn.Module, dense: nn.Module, run: Any, wrong: list[str], ranks: Ranks) -> tuple[str, str]:
    """`wrong` names the outputs and gradients that differ. A collective."""
    names = _watched(ours)
    mine, theirs = _outputs(ours, names, run), _outputs(dense, names, run)
    order = [name for name, _ in theirs]
    if all(name.endswith(".grad") for name in wrong):
        return _of_gradients(ours, order, wrong, ranks)
    # Between a column layer and its row layer, a rank has its own features, which have no counterpart.
    places = [place for place, call in enumerate(theirs) if _differs(ours, call[0], mine.get(call, {}), theirs[call])]
    place = min(ranks.exchange(min(places, default=len(order) - 1)))
    return order[place], _cause(ours, order[place], order[:place])


def _differs(ours: nn.Module, name: str, mine: dict[str, Tensor], theirs: dict[str, Tensor]) -> bool:
    module = ours.get_submodule(name)
    inside = name and not _is_attention(module) and _attends(ours, name)
    if inside or (isinstance(module, ColumnParallelLinear) and not module.gather_output):
        return False
    whole = {key: y for key, y in mine.items() if key in theirs and y.shape == theirs[key].shape}
    return any(error > sharding.LIMIT for error in sharding.errors(whole, {key: theirs[key] for key in whole}).values())


def _cause(ours: nn.Module, name: str, before: list[str]) -> str:
    module = ours.get_submodule(name)
    if _is_attention(module):
        return _ATTENTION
    if role_of(module, FusedMLP):
        return _FUSED
    columns = [(key, layer) for key in before if isinstance(layer := ours.get_submodule(key), ColumnParallelLinear)]
    if not columns:
        return "It is not given the same input as in the dense model, or it reads a sharded layer's weight."
    key, column = columns[-1]
    if not isinstance(module, RowParallelLinear):
        return f"It is given this rank's features of {key}, as if they were all. 'head' gathers them."
    if column.out_features > module.in_features:
        return (
            f"{key} computes several tensors at once, such as gate and up, or Q, K and V, and 'column' does not give a "
            "rank the same features of each. Use the style 'mlp' with packed=True, or 'attention'."
        )
    return (
        f"Between {key} and it, something looks at more than one feature at a time, such as a norm, a softmax or a "
        "split into heads. Only element-wise work may lie between 'column' and 'row'."
    )


def _of_gradients(ours: nn.Module, order: list[str], wrong: list[str], ranks: Ranks) -> tuple[str, str]:
    """The backward pass meets the last module first, and spoils the gradients of those before it."""
    parameters, places = dict(ours.named_parameters()), {name: place for place, name in enumerate(order)}
    names = [name.removesuffix(".grad") for name in wrong if name.removesuffix(".grad") in parameters]
    if not names:
        return "", _UNSUMMED.replace("After it, a", "A")
    last = max(names, key=lambda name: places.get(name.rpartition(".")[0], -1))
    owner, parameter = last.rpartition(".")[0], parameters[last]
    whole = all(placement.is_replicate() for placement in getattr(parameter, "placements", ()))
    prints = ranks.exchange(sharding.fingerprint({} if parameter.grad is None else {last: local(parameter.grad)}))
    return owner, _PARTIAL if whole and not sharding.alike(prints) else _UNSUMMED
