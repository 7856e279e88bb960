"""A model's own norms: what kind each is, and running it on our kernel."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from inspect import unwrap
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_triton.models import replicated, tracing
from tp_triton.models.plan import part_of
from tp_triton.models.replicated import HeadSlice, Replicated
from tp_triton.models.roles import Role, overrides, role_of
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import arguments_of, is_close, numbers, probe
from tp_triton.nn.fusion import Decision, Part, fuses_unless, is_patched, obstacle, patch_of
from tp_triton.ops import norm, pairs
from tp_triton.ops.add_norm import add_norm
from tp_triton.ops.tensors import Norm
from tp_triton.sharding import local

_EPS = ("variance_epsilon", "eps", "epsilon")


class NormKind(NamedTuple):
    eps: str  # the attribute that holds it
    centres: bool  # as LayerNorm does, and RMSNorm does not
    offset: bool  # the weight is stored less one
    biased: bool
    promotes: bool  # the result has the weight's dtype where that is wider than the input's
    narrows: bool  # and where that is narrower, as T5's has
    stock: bool  # it calls PyTorch's own op, which autocast on CUDA runs in fp32

    def compute(self, x: Tensor, mean: Any, variance: Tensor, eps: float, weight: Tensor, bias: Any) -> Tensor:
        """In plain PyTorch. Without `centres`, `variance` is the mean square."""
        y = (x - mean if self.centres else x) * torch.rsqrt(variance + eps) * (1 + weight if self.offset else weight)
        return y + bias if self.biased else y

    def result_dtype(self, given: torch.dtype, weight: torch.dtype, device: torch.device) -> torch.dtype:
        if self.narrows and weight.itemsize == 2:
            return weight
        if self.promotes:
            return torch.promote_types(given, weight)
        widened = self.stock and device.type == "cuda" and torch.is_autocast_enabled("cuda")
        return torch.promote_types(given, torch.float32) if widened else given


def norm_kind(module: nn.Module) -> NormKind | None:
    """None unless it is a LayerNorm or an RMSNorm over the last axis, with a weight."""
    own = dict(module.named_parameters())
    eps = next((name for name in _EPS if isinstance(getattr(module, name, None), float)), None)
    if eps is None or set(own) - {"bias"} != {"weight"} or {value.dim() for value in own.values()} != {1}:
        return None
    if is_patched(type(module)):
        return None
    size = len(own["weight"])
    affine = dict(zip(own, numbers(2, size)))
    # Rows that are large, to find a clamp, and small, to find where eps goes. Their mean is not zero.
    x = (numbers(2, 3, size) + 0.5) * torch.tensor([[1e3], [1.0], [getattr(module, eps) ** 0.5]], device="cpu")
    found, halves = probe(module, x, **affine), {name: value.bfloat16() for name, value in affine.items()}
    promotes = getattr(probe(module, x.bfloat16(), **affine), "dtype", None) == torch.float32
    narrows = getattr(probe(module, x, **halves), "dtype", None) == torch.bfloat16
    stock = isinstance(module, nn.LayerNorm) or "layer_norm" in unwrap(type(module).forward).__code__.co_names
    for centres, offset in product((False, True), repeat=2):
        kind = NormKind(eps, centres, offset, "bias" in own, promotes, narrows, stock)
        mean = x.mean(-1, keepdim=True)
        variance = (x - mean * centres).square().mean(-1, keepdim=True)
        if is_close(found, kind.compute(x, mean, variance, getattr(module, eps), affine["weight"], affine.get("bias"))):
            return kind
    return None


def shard(surgery: Surgery, name: str, kind: NormKind) -> None:
    whole = replicated.replicate(surgery, name)
    if not whole.slices:  # or it is a norm over all heads
        whole.is_leaf = True
        surgery.add(name, FusedNorm(kind, surgery.group, whole))


@dataclass(eq=False)
class FusedNorm(Role):
    kind: NormKind
    group: str
    replicated: Replicated
    decision: Decision = field(default_factory=Decision)

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not fuses_unless("norm", self.obstacle(module)):
            return dense(*args, **kwargs)
        weight, bias = self.tensors(module)
        weights = Norm(self.replicated.plain(weight), None if bias is None else self.replicated.plain(bias))
        return norm.norm(args[0], weights, self.settings(module, self.dtype(module, args[0].dtype, args[0].device)))[0]

    def obstacle(self, module: nn.Module) -> str | None:
        own = module._parameters
        if own.get("weight") is None or (own.get("bias") is not None) != self.kind.biased:
            return "its weight or its bias is not a plain parameter"
        return self.decision.about(module, patch_of)

    def tensors(self, module: nn.Module) -> Norm:
        """As the kernel takes them. Nothing here sums their gradients."""
        weight, bias = local(module._parameters["weight"]), local(module._parameters.get("bias"))
        return Norm(1 + weight.float() if self.kind.offset else weight, bias)

    def settings(self, module: nn.Module, dtype: torch.dtype, residual: bool = False) -> norm.Settings:
        return norm.Settings(self.group, False, getattr(module, self.kind.eps), self.kind.centres, residual, dtype)

    def dtype(self, module: nn.Module, given: torch.dtype, device: torch.device) -> torch.dtype:
        """That of the dense module's result."""
        weight: Any = module._parameters["weight"]
        return self.kind.result_dtype(given, weight.dtype, device)


@dataclass(eq=False)
class WideNorm(Role):
    """A norm over the features of all heads, given this rank's. The ranks exchange two sums for each token."""

    kind: NormKind
    counted: HeadSlice  # of its input's heads: a KV head that several ranks compute counts on one of them
    replicated: Replicated
    decision: Decision = field(default_factory=Decision)

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Any, /, x: Tensor) -> Tensor:
        if patch := self.decision.about(module, patch_of):
            raise ValueError(f"{patch}, which cannot run on one rank's heads: patch it before parallelize")
        own: Any = module._parameters
        kind, group, whole = self.kind, self.replicated.summed_over, own["weight"]
        weight = self.replicated.plain(whole, "weight").float()
        bias = self.replicated.plain(own["bias"], "bias").float() if kind.biased else None
        counted = self.counted.of(wide := x.float())
        sums = torch.stack([counted.sum(-1), counted.square().sum(-1)], -1)
        mean, square = (pairs.sum_gradient(pairs.sum_partials(sums, group), group) / len(whole)).split(1, -1)
        variance = (square - mean.square()).clamp(min=0) if kind.centres else square
        y = kind.compute(wide, mean, variance, getattr(module, kind.eps), weight, bias)
        return y.to(kind.result_dtype(x.dtype, whole.dtype, x.device))


def add_and_normalise(module: Any, x: Tensor, branch: Tensor) -> Tensor:
    """`module(x + branch)`."""
    if (role := role_of(module, FusedNorm)) is None:
        reason: str | None = f"the norm is a {type(module).__name__}"
    else:
        reason = role.obstacle(module) or obstacle([Part("the norm", module)], None)
    if not fuses_unless("add and norm", reason) or role is None:
        return module(x + branch)
    dtype = role.dtype(module, torch.promote_types(x.dtype, branch.dtype), x.device)
    return add_norm(x, branch, role.tensors(module), role.settings(module, dtype))[0]


def branch_end(prefix: str, x: str, result: Any) -> Any:
    """The dense layer's node, if `result` is BERT's `LayerNorm(dropout(dense(...)) + x)`."""
    norm, total = tracing.call(result)
    terms = tracing.operands(total, operator.add)
    branches = [tracing.call(term) for term in terms if not tracing.is_input(term, x)]
    fits = norm == f"{prefix}LayerNorm" and len(terms) == 2 and [name for name, _ in branches] == [f"{prefix}dropout"]
    return branches[0][1] if fits and tracing.call(branches[0][1])[0] == f"{prefix}dense" else None


def is_post_norm(module: nn.Module) -> bool:
    def read(end: Any, result: Any) -> bool:
        return tracing.is_input(tracing.call(end(result))[1], "hidden_states")

    given = ["hidden_states", "input_tensor"]
    fits = isinstance(part_of(module, "LayerNorm"), nn.Module) and list(arguments_of(module)) == given
    return fits and bool(tracing.shape_of(module, given, partial(read, partial(branch_end, "", given[1]))))


@dataclass(eq=False)
class PostNorm(Role):
    """On BERT's module for the end of a branch."""

    decision: Decision = field(default_factory=Decision)

    @overrides("forward")
    def forward(
        self, module: Any, dense: Callable[..., Tensor], /, hidden_states: Tensor, input_tensor: Tensor
    ) -> Tensor:
        if not fuses_unless("add and norm", self.decision.about(module, patch_of)):
            return dense(hidden_states, input_tensor)
        return add_and_normalise(module.LayerNorm, input_tensor, module.dropout(module.dense(hidden_states)))
