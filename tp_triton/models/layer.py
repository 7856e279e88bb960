"""A Hugging Face layer as our block: its own attention module between our projections, and then one pipeline.

Under sequence parallelism the layers hand each other a slice of the tokens. The batch's tokens are laid end to end and
padded with zeros to a multiple of the ranks, so any shape splits evenly. A slice is `[tokens, hidden]`, and whole
hidden states are `[batch, length, hidden]`.
"""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from inspect import Parameter
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from tp_triton.models import compat, experts, hints, one_token, randomness, tracing
from tp_triton.models.attention import ready
from tp_triton.models.linear import ModelDropout
from tp_triton.models.mlp import FusedMLP
from tp_triton.models.norms import FusedNorm
from tp_triton.models.plan import MLP, Attention, Layer, Mixture, find, join, part_of
from tp_triton.models.replicated import Replicated
from tp_triton.models.roles import Role, dense_class_of, known_role, overrides, role_of
from tp_triton.models.steps import Names, Steps, base_name
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import Number, arguments_of
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.fusion import Decision, Part, fuses_unless, obstacle, patch_of
from tp_triton.ops import block, pairs
from tp_triton.ops.experts import Settings as ExpertSettings
from tp_triton.ops.experts import expert_block
from tp_triton.ops.inputs import compare_gradient, compare_inputs
from tp_triton.ops.tensors import Linear

# Recognising it


class _Branch(NamedTuple):
    core: Node
    input: Any
    norm: str | None
    after: str | None
    dropouts: tuple[str, ...]
    scale: str | None


def shape_of(
    module: nn.Module, attention: tuple[str, Attention], mlp: tuple[str, MLP | Mixture], norms: Collection[str]
) -> Layer | None:
    """The layer's attention and MLP are given by name, with their styles."""
    given = _own_arguments(module)
    within, then = (mlp[1].dropout, mlp[1].then) if isinstance(mlp[1], MLP) else ((), ())

    def read(result: Any) -> Layer | None:
        terms = tracing.operands(result, operator.add)
        branches = [_branch(module, term, norms) for term in terms if not tracing.is_input(term, given[0])]
        by_core = {branch.core.target: branch for branch in branches if branch}
        if len(terms) != 3 or len(branches) != 2 or set(by_core) != {attention[0], mlp[0]}:
            return None
        first, second = by_core[attention[0]], by_core[mlp[0]]
        parallel, middle = tracing.is_input(second.input, given[0]), tracing.operands(second.input, operator.add)
        in_turn = len(middle) == 2 and set(middle) == {t for t in terms if _branch(module, t, norms) != second}
        if not (tracing.is_input(first.input, given[0]) and (parallel or in_turn) and first.scale == second.scale):
            return None
        if tracing.call(second.core)[0] is None or not _passes_arguments_on(module, first.core):
            return None
        inside, after = _attention_dropouts(module, *attention)
        ends, rates = [], [*inside, *(join(mlp[0], key) for key in within)]
        for names in ((*after, *first.dropouts), (*(join(mlp[0], key) for key in then), *second.dropouts)):
            single = len(names) == 1 and isinstance(find(module, names[0]), nn.Module)
            single = single and not ("." in names[0] and (first.after or second.after))  # it comes before that norm
            ends.append(names[0] if single else None)
            rates += () if single else names
        return Layer(
            first.norm, attention[0], second.norm, mlp[0], first.after, second.after, ends[0], ends[1], first.scale,
            parallel, tuple(dict.fromkeys(rates)),
        )  # fmt: skip

    return tracing.shape_of(module, given, read) if given else None


def _branch(module: nn.Module, node: Any, norms: Collection[str]) -> _Branch | None:
    def normed(node: Any) -> tuple[str | None, Any]:
        name, before = tracing.call(node)
        return (name, before) if name in norms else (None, node)

    factors = tracing.operands(node, operator.mul)
    scales = [factor for factor in factors if isinstance(factor, Number)]
    if len(factors) - len(scales) != 1 or len(scales) > 1:
        return None
    dropouts, node = tracing.dropouts(module, next(factor for factor in factors if not isinstance(factor, Number)))
    after, node = normed(node)
    core, index = tracing.item(node)
    if not isinstance(core, Node) or core.op != "call_module" or index not in (None, 0):
        return None
    first = next(iter(arguments_of(find(module, str(core.target)))), "")
    norm, x = normed(core.args[0] if core.args else core.kwargs.get(first))
    return _Branch(core, x, norm, after, dropouts, scales[0].name if scales else None)


def _passes_arguments_on(module: nn.Module, core: Node) -> bool:
    """Whether attention gets nothing but the layer's own arguments, under their own names."""
    first, *names = arguments_of(find(module, str(core.target)))
    passed = {**dict(zip(names, core.args[1:])), **core.kwargs}
    withheld = set(names) & set(_own_arguments(module)) - set(passed)
    return not withheld and all(name == first or tracing.is_input(value, name) for name, value in passed.items())


def _own_arguments(module: nn.Module) -> list[str]:
    """Without those of cross-attention. A call that has them runs the layer's own forward."""
    return [name for name in arguments_of(module) if not name.startswith("encoder_")]


def _attention_dropouts(module: nn.Module, name: str, style: Attention) -> tuple[list[str], list[str]]:
    """Attention's dropout that may come after its output projection, and that which is known to come last."""
    attention = find(module, name)
    found = [*style.dropout, *(key for key, child in attention.named_children() if isinstance(child, nn.Dropout))]
    found = [key for key in dict.fromkeys(found) if key.rpartition(".")[2] not in hints.WEIGHT_DROPOUTS]
    is_last = compat.is_builtin(attention) and isinstance(part_of(attention, hints.RESIDUAL_DROPOUT), nn.Dropout)
    last = [hints.RESIDUAL_DROPOUT] if is_last else []
    return [join(name, key) for key in found if key not in last], [join(name, key) for key in last]


# Making it a block


def make_block(
    surgery: Surgery, name: str, layer: Layer, attention: Attention, inner: MLP | Mixture, in_stack: bool, is_last: bool
) -> None:
    """After its parts' styles and its norms. The layers `in_stack` can hand each other slices."""
    module = surgery.get(name)
    head_norms = [join(layer.attention, key) for key in attention.head_norms]
    reads_input = attention.gates or attention.latent or attention.others
    routed, owner = None, layer.mlp  # of the MLP that the block computes
    if isinstance(inner, Mixture):
        routed, owner = experts.routed(surgery, join(name, layer.mlp), inner), join(owner, inner.shared or "")
    fused = surgery.role(join(name, owner), FusedMLP)
    names = Names(
        () if reads_input else tuple(join(layer.attention, key) for key in attention.qkv),
        join(layer.attention, attention.out),
        tuple(join(owner, key) for key in (fused.style.first, fused.style.up, fused.style.out) if key) if fused else (),
        layer.norms,
        tuple(key for key in head_norms if surgery.role(join(name, key), FusedNorm)),
        tuple(f"{join(layer.attention, key)}." for key in attention.others),
    )
    unfit = None if (routed if isinstance(inner, Mixture) else fused) else f"{layer.mlp} does not run as one op"
    scatters = surgery.options.sequence_parallel and in_stack
    if unfit and scatters:
        raise ValueError(f"sequence_parallel=True needs {name} to run as a block, but {unfit}")
    own, theirs = arguments_of(module), arguments_of(module.get_submodule(layer.attention))
    required = [key for key in list(theirs)[1:] if key in own and theirs[key].default is Parameter.empty]
    role = BlockLayer(
        layer, names, unfit, tuple(own),
        defaults={key: own[key].default for key in required if own[key].default is not Parameter.empty},
        switches={key: value for key, value in hints.switches_of(module).items() if isinstance(value, bool)},
        group=surgery.group, ranks=surgery.ranks, scatters=scatters and surgery.ranks > 1, is_last=is_last,
        inner=owner if fused else None, routed=routed,
    )  # fmt: skip
    surgery.add(name, role, may_be_patched=True)


# Running it


class Batch(NamedTuple):
    rows: int
    length: int

    @property
    def tokens(self) -> int:
        return self.rows * self.length

    def flattened(self, x: Tensor, ranks: int) -> Tensor:
        x, extra = x.flatten(0, 1), -self.tokens % ranks
        return F.pad(x, (0, 0, 0, extra)) if extra else x

    def restored(self, x: Tensor) -> Tensor:
        return (x if x.shape[0] == self.tokens else x[: self.tokens]).unflatten(0, (self.rows, self.length))


@dataclass(eq=False)
class BlockLayer(Role):
    """If a part has a hook, or has been wrapped, patched or replaced, the layer's own forward runs, on all the tokens.

    The keyword `tp_batch` of its forward says that it may take and return a slice, and of what batch.
    """

    shape: Layer
    names: Names
    unfit: str | None  # why it can never be fused
    arguments: tuple[str, ...]  # the names of its forward's
    defaults: dict[str, Any]  # of those that attention has no default for
    switches: dict[str, bool]  # the attributes with which its forward had that shape
    group: str
    ranks: int
    scatters: bool
    is_last: bool
    inner: str | None  # the module that has the MLP's layers. Experts may have no shared one.
    routed: experts.Routed | None
    kinds: dict[str, type] = field(default_factory=dict)  # of its modules, as `parallelize` left them
    decision: Decision = field(default_factory=Decision)
    decoding: one_token.OneToken = field(default_factory=one_token.OneToken)

    def finish(self, module: nn.Module) -> None:
        parts = module.named_modules(remove_duplicate=False)
        self.kinds = {name: type(compat.base_of(part)) for name, part in parts if name and ".lora_" not in name}

    @overrides("forward")
    def forward(
        self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, tp_batch: Batch | None = None, **kwargs: Any
    ) -> Any:
        named = {**self.defaults, **dict(zip(self.arguments, args)), **kwargs}
        x = named.pop(self.arguments[0])
        if tp_batch is None and self.decoding.can_repeat(x):
            compare_inputs(module, self.group, "a layer", {"the hidden states": x})
            return self.decoding.again(x, named, self.group)
        given_slice, gives_slice = tp_batch is not None and x.dim() == 2, tp_batch is not None and not self.is_last
        batch = tp_batch if tp_batch and given_slice else Batch(x.shape[0], x.shape[1])
        parts, reason = self.decision.about(module, self._decide)
        reason = reason or self._obstacle_to_call(module, parts, named, given_slice or x.dim() == 3)
        if not fuses_unless("layer", reason, module, self.group):
            x = self._gathered(x, batch) if given_slice else x
            args, kwargs = ((x, *args[1:]), kwargs) if args else (args, kwargs | {self.arguments[0]: x})
            y = dense(*args, **kwargs)
            return self._sliced(y, batch) if gives_slice else y
        looked = compare_inputs(module, self.group, "a layer", {} if given_slice else {"the hidden states": x})
        # A step of decoding has too few tokens to be worth two more collectives.
        if tp_batch is None and one_token.applies(x) and not (self.routed and self._shows_experts(parts)):
            scale = float(getattr(module, self.shape.scale)) if self.shape.scale else None
            y = self.decoding.run(partial(self._run, module), parts, x, named, self.group, self.shape.attention, scale)
        elif tp_batch is None and not (self.scatters and batch.length > 1):
            y = self._run(module, parts, x, named, None)
        else:
            y = self._run(module, parts, x if given_slice else self._sliced(x, batch), named, batch)
            y = y if gives_slice else self._gathered(y, batch)
        return compare_gradient(module, self.group, "a layer", y) if looked and not gives_slice else y

    def _shows_experts(self, parts: dict[str, Any]) -> bool:
        """Whether a module of the mixture has to be called, which a replay would not do."""
        assert self.routed is not None
        return compat.records_routers() or self.routed.obstacle(parts[self.shape.mlp]) is not None

    def is_patched(self, module: nn.Module) -> bool:
        return self.decision.about(module, self._decide)[1] is not None and patch_of(module) is not None

    def _sliced(self, x: Tensor, batch: Batch) -> Tensor:
        return pairs.split(batch.flattened(x, self.ranks), self.group, -2)

    def _gathered(self, x: Tensor, batch: Batch) -> Tensor:
        return batch.restored(pairs.gather(x, self.group, -2, x.shape[0] * self.ranks))

    def _decide(self, module: nn.Module) -> tuple[dict[str, Any], str | None]:
        """The modules inside the layer, and why they cannot be fused."""
        names, parts = self.names, {name: part for name, part in module.named_modules(remove_duplicate=False) if name}
        if reason := self.unfit or patch_of(module):
            return parts, reason
        for name in (*names.qkv, names.out, *names.mlp, *names.norms, *names.head_norms):
            if name not in parts:
                return parts, f"{name} has been removed, or what held it has been replaced or wrapped"
        bare: list[str] = []  # the parts that may have adapters on their parameters
        found, router = [], ""
        if self.routed is not None:
            style = self.routed.style
            bare = [join(self.shape.mlp, key) for key in (style.router, style.experts, style.gate) if key]
            router = bare[0]
        for name, part in parts.items():
            if f"{name}.".startswith(names.called):
                continue
            own = name.replace(".base_layer", "")
            called, kind = (compat.RECORDING,) if own in (self.shape.attention, router) else (), self.kinds.get(own)
            is_adapter = compat.is_lora(part) or (compat.is_parameter_lora(part) and own in bare)
            if compat.is_lora(part) and (reason := _adapter_obstacle(name, part)):
                return parts, reason
            found.append(Part(name, part, () if kind is None or is_adapter else (kind,), called=called))
        leader = parts[base_name(parts, names.out)]
        if reason := obstacle(found, leader):
            return parts, reason
        return parts, f"{names.out} has its own sequence_parallel=True" if leader.sequence_parallel else None

    def _obstacle_to_call(self, module: nn.Module, parts: dict[str, Any], named: dict[str, Any], batched: bool) -> Any:
        """What plain attributes and the arguments say, which can change with no sign."""
        if not batched or named.get("encoder_hidden_states") is not None:
            return "it is not called as self-attention over a batch"
        for name in self.shape.rates:
            if randomness.drops(module, name):
                return f"{name} is on"
        for name, value in self.switches.items():
            if getattr(module, name) != value:
                return f"{name} has changed"
        if self.inner is not None and not (role := known_role(parts[self.inner], FusedMLP)).has_activation(
            parts[self.inner]
        ):
            return f"{self.inner}.{role.style.activation} has been replaced"
        return None

    def _run(
        self, module: nn.Module, parts: dict[str, Any], x: Tensor, named: dict[str, Any], scattered: Batch | None
    ) -> Tensor:
        """With `scattered`, `x` and the result are this rank's slice of that batch."""
        layer, names = self.shape, self.names
        steps = Steps(parts, names, self.group, scattered is not None)
        normed, x = steps.open_branch(layer.attention_norm, x)
        attended = self._attend(steps, normed, named, scattered)
        del normed
        activation = "silu" if self.inner is None else known_role(parts[self.inner], FusedMLP).activation
        scale = float(getattr(module, layer.scale)) if layer.scale else 1.0
        # Under one name for all the layers, which turn their dropout or their adapters on and off together.
        kind = "block" if self.routed is None else "block of experts"
        if fuses_unless(kind, self._interruption(steps), kind, self.group):
            later = (layer.mlp_norm, layer.after_attention, layer.after_mlp)
            given = (names.out, *names.mlp), later, activation, scale
            if self.routed is None:
                return block.block(x, attended, *steps.for_block(*given))
            stacks, router, mixing = self.routed.arguments(parts[layer.mlp], attended)
            weights, settings, adapters = steps.for_block(*given, [Linear(stacks.first), Linear(stacks.out)])
            y, *logits = expert_block(x, attended, weights, stacks, router, ExpertSettings(settings, mixing), adapters)
            for each in logits:  # without the padding of the last slice
                self.routed.record(parts[layer.mlp], each if scattered is None else each[: scattered.tokens])
            return y

        def closed(branch: Tensor, norm: str | None, dropout: str | None) -> Tensor:
            branch = steps.dropout(dropout, steps.norm(norm, branch))
            return branch if scale == 1 else branch * scale

        first = closed(steps.row(names.out, attended), layer.after_attention, layer.attention_dropout)
        normed, x = steps.open_branch(layer.mlp_norm, x, None if layer.parallel else first)
        inner = steps.mlp(names.mlp, activation, normed) if self.routed is None else self._mix(parts, normed, scattered)
        second = closed(inner, layer.after_mlp, layer.mlp_dropout)
        return second + first + x if layer.parallel else second + x

    def _mix(self, parts: dict[str, Any], normed: Tensor, scattered: Batch | None) -> Tensor:
        """By the mixture's own code, on all the tokens."""
        y = parts[self.shape.mlp](normed if scattered is None else self._gathered(normed, scattered))
        y = y[0] if isinstance(y, tuple) else y
        return y if scattered is None else self._sliced(y, scattered)

    def _interruption(self, steps: Steps) -> str | None:
        """What the block op cannot do, if the layer needs it."""
        layer, names = self.shape, self.names
        if layer.parallel:
            return "the residual is parallel"
        if layer.mlp_norm is None:
            return "there is no norm before the MLP"
        reasons = [f"{name} is on" for name in (layer.attention_dropout, layer.mlp_dropout) if steps.drops(name)]
        reasons += [f"{name} has an adapter that is not fused" for name in (names.out, *names.mlp) if steps.apart(name)]
        kinds = [steps.norm_kind(name) for name in names.norms if name != layer.attention_norm]
        reasons += ["its norms differ in eps or in kind" for kind in kinds if kind != kinds[0]]
        if len(reasons) == 0 and self.routed is not None:
            return self.routed.obstacle(steps.parts[layer.mlp])
        return reasons[0] if reasons else None

    def _attend(self, steps: Steps, normed: Tensor, named: dict[str, Any], scattered: Batch | None) -> Tensor:
        """This rank's heads. Attention is handed its projections' results, and what follows the core passes through."""
        layer, names, parts = self.shape, self.names, steps.parts
        shards = steps.columns(names.qkv, normed) if names.qkv else []
        if scattered is not None and not names.qkv:
            normed = self._gathered(normed, scattered)
        elif scattered is not None:  # attention takes only a shape from its input
            shards = [scattered.restored(shard) for shard in shards]
            normed = normed.new_empty(()).expand(*scattered, normed.shape[-1])
        stand_ins: dict[Any, Any] = {names.out: _same, layer.attention_dropout or names.out: _same}
        for name, shard in zip(names.qkv, shards):
            stand_ins[name] = partial(ready, parts[base_name(parts, name)].for_attention(shard))
        for name in names.head_norms:
            stand_ins[name] = partial(steps.norm, name)
        prefix = f"{layer.attention}."
        inside = {name[len(prefix) :]: function for name, function in stand_ins.items() if name.startswith(prefix)}
        attended = parts[layer.attention](normed, tp_stand_ins=inside, **named)[0]
        attended = parts[base_name(parts, names.out)].from_attention(attended)
        return attended if scattered is None else scattered.flattened(attended, self.ranks)


def _same(x: Tensor) -> Tensor:
    return x


def _adapter_obstacle(name: str, layer: Any) -> str | None:
    """Why the adapters of peft's layer are not the plain LoRA that a block computes. They may come and go."""
    for key, variant in layer.lora_variant.items():
        return f"{name} has the adapter {key!r}, which is a {type(variant).__name__}"
    for part in (*layer.lora_A.values(), *layer.lora_B.values()):
        if not (isinstance(part, ShardedLayer) or (role_of(part, Replicated) and dense_class_of(part) is nn.Linear)):
            return f"a factor of {name} has been replaced or wrapped by a {type(part).__name__}"
    for part in layer.lora_dropout.values():
        if type(part) not in (ModelDropout, nn.Identity):
            return f"the dropout of an adapter of {name} is a {type(part).__name__}"
    return None
