"""A mixture of experts: recognising it, splitting each expert by width as an MLP is, and running it.

Where its layer runs as a block, `Routed` hands the block's op its tensors. Otherwise transformers' own code computes on
this rank's shards. Either way the router stays whole and sees all the tokens, so its gradients, and those of an
auxiliary loss, are complete on every rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.compute.grouped_torch import gated
from tp_triton.kernels.config import cdiv
from tp_triton.kernels.grouped import ALIGNMENT, Gating, pads_width
from tp_triton.models import compat, hints, replicated
from tp_triton.models.mlp import FusedMLP
from tp_triton.models.parameter_adapters import adapted
from tp_triton.models.plan import Mixture, join, part_of
from tp_triton.models.roles import Role, dense_class_of, forward_with, known_role, overrides, role_of
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import is_close, numbers, probe
from tp_triton.nn.fusion import Decision, Part, fuses_unless, is_patched, obstacle, patch_of, undecorated
from tp_triton.ops import pairs, routers
from tp_triton.ops.checks import compute_dtype
from tp_triton.ops.experts import Mixing
from tp_triton.ops.tensors import Experts, Router
from tp_triton.sharding import Split, local

_STACKS = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")  # as `Experts` has them


# Recognising it


def layout_of(module: Any) -> dict[str, Split] | None:
    """Each parameter's split. None unless they are such experts."""
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    first = "gate_up_proj" if "gate_up_proj" in shapes else "up_proj"
    known = {first, "down_proj", f"{first}_bias", "down_proj_bias"}
    if set(shapes) - known or any(len(shapes.get(name, ())) != 3 for name in (first, "down_proj")):
        return None
    if getattr(module, "has_post_expert_norm", False):  # which needs the sum
        return None
    parts, (_, rows, columns) = 1 + (first == "gate_up_proj"), shapes["down_proj"]
    transposed = getattr(module, "is_transposed", shapes[first][1:] != (parts * columns, rows))
    width = rows if transposed else columns
    if shapes[first][1:] != ((columns, parts * width) if transposed else (parts * width, rows)):
        return None
    splits = {name: Split(shape) for name, shape in shapes.items()}
    splits["down_proj"] = Split(shapes["down_proj"], 1 if transposed else 2)
    packed = {name: axis for name, axis in ((first, 1 + transposed), (f"{first}_bias", 1)) if name in shapes}
    apart = getattr(module, "is_concatenated", True)  # all of gate and then all of up, and not feature by feature
    for name, axis in packed.items():
        shape, two = shapes[name], (2, width) if apart else (width, 2)
        unpacked = Split((*shape[:axis], *two, *shape[axis + 1 :]), axis + apart, shape, axis=axis)
        splits[name] = unpacked if parts == 2 else Split(shape, axis)
    return splits


def mixture_of(module: nn.Module) -> Mixture | None:
    def child(names: Sequence[str]) -> str | None:
        return next((name for name in names if isinstance(part_of(module, name), nn.Module)), None)

    if not (child(["experts"]) and layout_of(experts := _core(module, "experts"))):
        return None
    shared = child(hints.SHARED_EXPERTS)
    style = Mixture("experts", shared, child([hints.SHARED_EXPERT_GATE]) if shared else None, child(hints.ROUTERS))
    if style.router and _routing_of(_core(module, style.router)) and _gating_of(experts) and _only_mixes(module, style):
        return style
    return replace(style, router=None) if shared else None


def _core(module: nn.Module, name: Any) -> Any:
    return compat.base_of(getattr(module, name))


class Routing(NamedTuple):
    code: int
    names: tuple[str, ...]  # of its tensors, the weight first
    top_k: int
    widens: tuple[bool, ...]  # whether its logits are fp32 for a 16-bit input, without autocast and with it
    detached: tuple[str, ...]  # the tensors that only choose the experts, and so get no gradient, not even zeros


def reading_of(module: nn.Module, style: Mixture, ranks: int) -> tuple[Routing, Mixing]:
    """Of a dense mixture whose style has a router."""
    experts = _core(module, style.experts)
    routing, gating = _routing_of(_core(module, style.router)), _gating_of(experts)
    assert routing and gating
    width = cdiv(experts.down_proj.shape[1 if experts.is_transposed else 2], ranks)
    layout = experts.is_transposed, not experts.is_concatenated
    return routing, Mixing(routing.code, routing.top_k, width, *gating, *layout)


def _routing_of(router: nn.Module) -> Routing | None:
    """None unless an op can run the router's code on any part of the tokens."""
    tensors = dict((*router.named_parameters(), *router.named_buffers()))
    if list(router.children()) or is_patched(type(router)) or next(iter(tensors), "") != "weight" or len(tensors) > 3:
        return None
    constants = tuple(sorted(hints.constants_of(router).items()))
    code = routers.Code(undecorated(dense_class_of(router).forward), constants, tuple(tensors))
    return _probed_router(code, tuple(tensor.shape for tensor in tensors.values()))


@cache
@torch.no_grad()
def _probed_router(code: routers.Code, shapes: tuple[torch.Size, ...]) -> Routing | None:
    def given(dtype: torch.dtype = torch.float32) -> list[Tensor]:
        drawn = [numbers(*shape) * shape[-1] ** -0.5 for shape in shapes]
        return [each.to(dtype) for each in (numbers(3, 2, shapes[0][1]).flatten(0, 1), *drawn)]

    try:
        with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
            (x, *tensors), state, widens = given(), torch.get_rng_state(), []
            logits, weights, indices = whole = code(x, tensors)
            pieces = [torch.cat(parts) for parts in zip(*(code(piece, tensors) for piece in x.split([2, 4])))]
            is_pure = torch.equal(state, torch.get_rng_state()) and all(map(torch.equal, (x, *tensors), given()))
            for autocast in (False, True):
                with torch.autocast("cpu", torch.bfloat16, autocast):
                    narrow, *own = given(torch.bfloat16)
                    widens.append(code(narrow, tensors if autocast else own)[0].dtype == torch.float32)
        fits = logits.shape == (len(x), shapes[0][0]) and weights.shape == indices.shape == (len(x), indices.shape[1])
        fits = fits and indices.dtype == torch.int64 and indices.min() >= 0 and indices.max() < shapes[0][0]
        if fits and is_pure and all(map(is_close, pieces, whole)):
            return Routing(routers.register(code), code.names, indices.shape[1], tuple(widens), _unreached(code, given))
    except Exception:  # the model's own code, which may need more than a stand-in has
        pass
    return None


def _unreached(code: routers.Code, given: Callable[[], list[Tensor]]) -> tuple[str, ...]:
    with torch.inference_mode(False), torch.enable_grad():
        x, *tensors = (each.requires_grad_() for each in given())
        logits, weights, _ = code(x, tensors)
        grads = torch.autograd.grad(logits.sum() + weights.sum(), tensors, allow_unused=True)
    return tuple(name for name, grad in zip(code.names, grads) if grad is None)


def _gating_of(experts: Any) -> Gating | None:
    """None unless the grouped GEMM's epilogue computes what the experts do between their two products."""
    if not (hasattr(experts, "gate_up_proj") and hasattr(experts, "_apply_gate")) or is_patched(type(experts)):
        return None
    if experts.is_transposed and experts.is_concatenated:  # gate and up would not load as whole vectors
        return None
    if not _is_transformers_own(experts._apply_gate):
        return None
    candidates = [Gating(name)] if (name := hints.activation_of(part_of(experts, "act_fn"))) else []
    if all(type(part_of(experts, key)) in (int, float) for key in ("alpha", "limit")):
        candidates.append(Gating("silu", float(experts.alpha), float(experts.limit), clamp_is_closed()))
    x = numbers(4, 16) * torch.tensor([[0.1], [1.0], [10.0], [1e3]], device="cpu")  # large ones too, to find a clamp
    gate, up = x.chunk(2, 1) if experts.is_concatenated else (x[:, ::2], x[:, 1::2])
    found = probe(experts._apply_gate, x.clone())
    return next((gating for gating in candidates if is_close(found, gated(gate, up, gating))), None)


@cache
def clamp_is_closed() -> bool:
    """Whether PyTorch gives a gradient to a value on a clamp's limit, which 16-bit values often are. 2.14 does not."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.ones((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(max=1), x)[0])


def _is_transformers_own(method: Any) -> bool:
    return getattr(method, "__globals__", {}).get("__name__", "").startswith("transformers.")


def _only_mixes(module: nn.Module, style: Mixture, training: bool = False) -> bool:
    """Whether its forward is `experts(x, *router(x)) + sigmoid(gate(x)) * shared(x)`, tried on stand-ins."""
    names = {style.experts, style.shared, style.gate, style.router} - {None}
    if set(module._modules) != names or module._parameters or module._buffers or is_patched(type(module)):
        return False

    def router(x: Tensor, /) -> tuple[Tensor, ...]:
        x = x.flatten(0, -2)
        return x.cos(), x[:, :2].sin(), x[:, :2].argsort()

    def experts(x: Tensor, indices: Tensor, weights: Tensor, /) -> Tensor:
        return x * (weights * (indices + 1)).sum(1, keepdim=True)

    x = numbers(2, 3, _core(module, style.router).weight.shape[1]) * torch.tensor([[0.1], [1.0], [1e3]], device="cpu")
    stand_ins: dict[Any, Any] = {style.experts: experts, style.router: router, "training": training}
    expected = experts(x.flatten(0, 1), *router(x)[:0:-1]).view_as(x)
    if style.shared:
        stand_ins |= {style.shared: torch.abs} | ({style.gate: lambda x: x[..., :1].cos()} if style.gate else {})
        expected = expected + x.abs() * (x[..., :1].cos().sigmoid() if style.gate else 1)
    with torch.random.fork_rng([]):
        state, found = torch.get_rng_state(), probe(module, x.clone(), **stand_ins)
        draws = not torch.equal(state, torch.get_rng_state())
    return not draws and is_close(found[0] if isinstance(found, tuple) else found, expected)


# Sharding it


def shard(surgery: Surgery, name: str) -> None:
    module = surgery.get(name := join(name, compat.path_inside(surgery.get(name))))
    if (layout := layout_of(module)) is None:
        held = {key: list(parameter.shape) for key, parameter in module.named_parameters()}
        raise ValueError(f"{name} holds {held}, not experts in 3-D parameters gate_up_proj (or up_proj) and down_proj")
    role = ShardedExperts(surgery.group, surgery.ranks, surgery.rank, surgery.options.reduce_dtype)
    surgery.split_in_place(name, layout, role)


def sum_once(surgery: Surgery, name: str, style: Mixture) -> None:
    """After the shared expert's own style. One with a bias on its output keeps its own sum."""
    if style.shared and _joins(surgery, join(name, style.shared)):
        surgery.add(name, SumsOnce(style, surgery.group))


def _joins(surgery: Surgery, shared: str) -> bool:
    layers = [layer for path, layer in surgery.layers.items() if path.startswith(f"{shared}.")]
    return shared in surgery.fused and all(getattr(layer, "bias", None) is None for layer in layers)


def routed(surgery: Surgery, name: str, style: Mixture) -> "Routed | None":
    """For the layer around the mixture. None if its shared expert does not run as one op, or has biases."""
    if style.shared and not _joins(surgery, join(name, style.shared)):
        return None
    module = surgery.get(name)
    experts, router = _core(module, style.experts), _core(module, style.router)
    inner = join(name, str(style.router))
    replicated.replicate(surgery, inner := join(inner, compat.path_inside(surgery.get(inner))))
    surgery.add(inner, Recorded())
    constants = [hints.constants_of(part) for part in (module, router, experts)]
    functions = type(experts)._apply_gate, part_of(experts, "act_fn")
    return Routed(
        style,
        *reading_of(module, style, surgery.ranks),
        constants,
        functions,
        _only_mixes(module, style, training=True),
    )


# Running it as part of a block


@dataclass(eq=False)
class Routed:
    """What a block has to know of the mixture that it stands for. Its methods take the module around the experts."""

    style: Mixture
    routing: Routing
    mixing: Mixing
    constants: list[dict[str, Any]]  # of that module, the router and the experts, as they were recognised
    functions: tuple[Any, Any]  # the experts' `_apply_gate` and activation, likewise
    fits_training: bool

    def obstacle(self, module: Any) -> str | None:
        """What plain attributes say, which can change with no sign."""
        style = self.style
        router, experts = _core(module, style.router), _core(module, style.experts)
        if module.training and not self.fits_training:
            return f"in training mode, {type(module).__name__} does more than route, such as add noise"
        for part, constants in zip((module, router, experts), self.constants):
            for name, value in constants.items():
                if getattr(part, name) != value:
                    return f"{name} of {type(part).__name__} has changed"
        is_same = type(experts)._apply_gate is self.functions[0] and "_apply_gate" not in experts.__dict__
        if not is_same or getattr(experts, "act_fn", None) is not self.functions[1]:
            return "the experts' activation has been replaced"
        if compat.has_own_experts_code(experts):
            return "another implementation of the experts has been chosen"
        gate: Any = getattr(module, style.gate) if style.gate else None
        if gate is not None and compat.base_of(gate)._parameters["bias"] is not None:
            return f"{style.gate} has a bias"
        for key in compat.applied_adapters(gate) if compat.is_lora(gate) else []:
            dropout = gate.lora_dropout[key]
            if (dropout.training and getattr(dropout, "p", 0) > 0) or gate.lora_B[key]._parameters["bias"] is not None:
                return f"{style.gate} has an adapter with dropout or a bias"
        return None

    def arguments(self, module: Any, x: Tensor) -> tuple[Experts, Router, Mixing]:
        """For the op. `x` is the attention core's result, which has all the tokens."""
        style, role = self.style, known_role(_core(module, self.style.experts), ShardedExperts)
        padded = pads_width(prod(x.shape[:-1]))
        held = role.used(_core(module, style.experts), _own(getattr(module, style.experts), _STACKS, role), padded)
        experts = Experts(*[held.get(name) for name in _STACKS])
        own = _own(getattr(module, str(style.router)), self.routing.names, role)
        own.update({name: own[name].detach() for name in self.routing.detached})
        tensors: list[Any] = [*[own[name] for name in self.routing.names], None, None]
        gate: Any = getattr(module, style.gate) if style.gate else None
        weight = None if gate is None else _own(gate, ("weight",), role)["weight"]
        for key in compat.applied_adapters(gate) if compat.is_lora(gate) else []:
            # In the factors' dtype, as peft computes it.
            a, b = (local(factor[key]._parameters["weight"]) for factor in (gate.lora_A, gate.lora_B))
            weight = weight + (b.T * a).sum(0, keepdim=True) * gate.scaling[key]
        dtype, kind = compute_dtype(x), "cuda" if x.is_cuda else "cpu"
        autocast = dtype.itemsize == 2 and torch.is_autocast_enabled(kind)
        logits = torch.float32 if self.routing.widens[int(autocast)] else dtype
        mixing = Mixing(*self.mixing[:-2], autocast, logits if compat.records_routers() else None)
        return experts, Router(tensors[0], tensors[1], tensors[2], weight), mixing

    def record(self, module: Any, logits: Tensor) -> None:
        """Shows transformers' hook on the router the logits of all the tokens, from which the auxiliary loss comes."""
        _core(module, self.style.router)(logits, tp_recorded=True)


def _own(module: Any, names: Sequence[str], role: "ShardedExperts") -> dict[str, Any]:
    """This rank's part of those parameters and buffers that the module has, with any adapters on them added."""
    core = compat.base_of(module)
    held = {name: local(core._parameters[name]) for name in names if name in core._parameters}
    for name in names:
        if name in core._buffers:  # backward routes again, and by then the load may have been rebalanced in place
            held[name] = core._buffers[name].clone() if torch.is_grad_enabled() else core._buffers[name]
    while compat.is_parameter_lora(module):
        name = module.parameter_name
        split = core.splits[name] if role_of(core, ShardedExperts) is not None else None
        held[name] = adapted(module, held[name], split, role.group, role.ranks, role.rank)
        module = module.base_layer
    return held


class Recorded(Role):
    """On the router. With the keyword `tp_recorded`, it is given its own logits, which a block has computed."""

    @overrides("forward")
    def forward(
        self, _: Any, dense: Callable[..., Any], /, *args: Any, tp_recorded: bool = False, **kwargs: Any
    ) -> Any:
        return args if tp_recorded else dense(*args, **kwargs)


# Running it by transformers' own code


@dataclass(eq=False)
class ShardedExperts(Role):
    """The keyword `tp_shared` gives a function that computes this rank's term of a shared expert, and its weights."""

    group: str
    ranks: int
    rank: int
    reduce_dtype: torch.dtype | None

    @overrides("forward")
    def forward(self, module: Any, dense: Any, /, *args: Any, tp_shared: Any = None, **kwargs: Any) -> Tensor:
        held = {name: local(getattr(module, name)) for name in module.splits}
        # A rank uses its own slice of a whole bias, whose gradient is summed in the same message as the input's.
        sliced = [name for name, split in module.splits.items() if split.is_used_in_slices]
        given: list[Any] = [*args, *kwargs.values(), None if tp_shared is None else tp_shared[1]]
        count = len(given)
        given += [held[name] for name in sliced]
        places = [place for place, value in enumerate(given) if isinstance(value, Tensor)]
        dtype = self.reduce_dtype or given[0].dtype
        for place, tensor in zip(places, pairs.sum_together([given[place] for place in places], self.group, dtype)):
            given[place] = tensor
        for name, bias in zip(sliced, given[count:]):
            held[name] = module.splits[name].used_slice(bias, self.ranks, self.rank)
        del given[count:]
        shards = {name: self._as_dense(shard, module.splits[name].with_axes) for name, shard in held.items()}
        if self.rank and (bias := shards.get("down_proj_bias")) is not None:
            shards["down_proj_bias"] = bias - bias.detach()  # it counts once, and has its whole gradient on every rank
        y = forward_with(module, shards)(*given[: len(args)], **dict(zip(kwargs, given[len(args) :])))
        if tp_shared is not None:
            shared = tp_shared[0](given[0])
            y = y + (shared if given[-1] is None else shared * given[-1])
        return pairs.sum_partials(y.to(dtype), self.group).to(y.dtype)

    def used(self, module: Any, held: dict[str, Tensor], padded: bool) -> dict[str, Tensor]:
        """For a block, from this rank's parts of the parameters."""
        found = {}
        for name, shard in held.items():
            split = module.splits[name]
            if split.is_used_in_slices:
                shard = split.used_slice(pairs.sum_gradient(shard, self.group), self.ranks, self.rank)
            found[name] = self._as_dense(shard, split.with_axes, padded)
        return found

    def _as_dense(self, shard: Tensor, split: Split, padded: bool = True) -> Tensor:
        """In the dense module's layout, as if its experts were narrower. If `padded`, a copy where its rows are odd."""
        if split.dim is None or (shard.dim() < len(split.shape) and not self.group):
            return shard
        if shard.dim() < len(split.shape):  # in the dense shape, with gate and up along one axis
            shard = shard.unflatten(split.axis, (shard.shape[split.axis] // 2, 2))
        width = shard.shape[split.dim]
        if self.group and padded and (extra := -width % ALIGNMENT if width else ALIGNMENT):  # zeros add nothing
            shard = F.pad(shard, (0, 0) * (shard.dim() - 1 - split.dim) + (0, extra))
        return shard if split.dense_shape is None else shard.flatten(split.axis, split.axis + 1)


@dataclass(eq=False)
class SumsOnce(Role):
    """On the module around the experts. Its shared expert is computed with them, and joins their two all-reduces."""

    style: Mixture
    group: str
    decision: Decision = field(default_factory=Decision)

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        style = self.style
        experts, shared = getattr(module, style.experts), getattr(module, str(style.shared))
        mlp = role_of(shared, FusedMLP)
        fused = fuses_unless("shared expert", self.decision.about(module, self._obstacle), module, self.group)
        if not (fused and mlp is not None and (layers := mlp.layers(shared))):
            return dense(*args, **kwargs)

        def both(x: Tensor, *routing: Any, **named: Any) -> Tensor:
            scale = torch.sigmoid(getattr(module, style.gate)(x)) if style.gate else None
            return experts(x, *routing, tp_shared=(partial(mlp.own_term, layers), scale), **named)

        stand_ins: dict[Any, Any] = {style.experts: both, style.shared: _zero, style.gate or style.shared: _zero}
        return forward_with(module, stand_ins)(*args, **kwargs)

    def _obstacle(self, module: nn.Module) -> str | None:
        style = self.style
        for name, kind in ((style.experts, ShardedExperts), (str(style.shared), FusedMLP)):
            if role_of(getattr(module, name), kind) is None:
                return f"{name} has been replaced or wrapped"
        parts = [Part(name, getattr(module, name)) for name in (style.experts, style.shared, style.gate) if name]
        return patch_of(module) or obstacle(parts, None)


def _zero(x: Tensor) -> Tensor:
    return x.new_zeros(())
