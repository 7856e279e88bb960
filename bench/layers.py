"""Our layers at a benchmark's shape, and the same layers as a PyTorch user would write them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench.shapes import Shape
from tp_triton.compute.fallback import activate
from tp_triton.nn import reference
from tp_triton.sharding import local

ROW_LAYERS = ("fc2", "down_proj", "o_proj")


def our_layer(layer: str, shape: Shape, heads: int = 1, mesh: DeviceMesh | None = None, **options: Any) -> Any:
    """`layer` is "mlp" or "block". With no mesh, it is as wide as one rank's shard."""
    torch.manual_seed(0)
    inner = shape.stripe if mesh is None else shape.intermediate
    options |= {"activation": shape.activation, "mesh": mesh}
    if layer == "block":
        return tp.ParallelBlock(shape.hidden, heads, inner, norm=shape.norm, gated=shape.gated, **options)
    return (tp.ParallelGatedMLP if shape.gated else tp.ParallelMLP)(shape.hidden, inner, **options)


class PlainMLP(reference.MLP):
    """Only calls its linears, with none of the reference's imitation of ranks."""

    def forward(self, x: Tensor) -> Tensor:
        first, *up, last = self.children()
        hidden = activate(first(x), self.activation)
        return last(hidden * up[0](x) if up else hidden)


class PlainAttention(reference.Attention):
    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        q, k, v = (p(x).unflatten(2, (-1, self.head_dim)).transpose(1, 2) for p in list(self.children())[:3])
        attend = partial(F.scaled_dot_product_attention, attn_mask=mask, is_causal=True)
        if x.dtype == torch.float64:  # no kernel for it spares the scores' memory, so one head at a time
            out = torch.cat([attend(*head) for head in zip(q.split(1, 1), k.split(1, 1), v.split(1, 1))], 1)
        else:
            out = attend(q, k, v)
        return self.o_proj(out.transpose(1, 2).flatten(2))


def plain_layer(layer: str, shape: Shape, heads: int, state: dict[str, Tensor]) -> nn.Module:
    """One of `shape.ranks` shards, on the tensors of `state`."""
    with torch.device("meta"):
        module: Any = PlainMLP(shape.hidden, shape.stripe, shape.activation, not shape.gated, shape.gated)
        if layer == "block":
            mlp, module = module, reference.Block(shape.hidden, heads, 1, shape.norm)
            module.attn = PlainAttention(shape.hidden, heads // shape.ranks, head_dim=shape.hidden // heads)
            module.mlp = mlp
    module.load_state_dict({name: state[name].view_as(p) for name, p in module.named_parameters()}, assign=True)
    return module


def shard_state(ours: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """This rank's slices. A row layer's bias counts once, so only the first rank keeps it."""
    state = {name: local(parameter).detach().to(dtype) for name, parameter in ours.named_parameters()}
    once = tuple(f"{name}.bias" for name in ROW_LAYERS) if ours.rank else ()
    return {name: torch.zeros_like(tensor) if name.endswith(once) else tensor for name, tensor in state.items()}


def reducing(module: nn.Module, reduce: Callable[[Tensor], Tensor]) -> nn.Module:
    """Tensor parallelism by hand: each row layer's GEMM, and then its all-reduce."""
    for name, layer in module.named_modules():
        if name.endswith(ROW_LAYERS):
            layer.register_forward_hook(lambda _, inputs, output: reduce(output))
    return module


def finished(tensor: Any) -> Tensor:
    """DTensor's layers return before their collective ends, and wait when the result is first used."""
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def inference(layer: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], list[Tensor]]:
    return torch.no_grad()(lambda: [finished(layer(x))])


def training(module: Any, x: Tensor, dy: Tensor) -> Callable[[], list[Tensor]]:
    """Forward and backward. The step returns the output and every gradient."""
    leaves = [x.detach().requires_grad_(), *module.parameters()]

    def step() -> list[Tensor]:
        y = module(leaves[0])
        output = finished(y).detach()
        dx, *d_parameters = torch.autograd.grad(y, leaves, dy)
        return [output, finished(dx), *d_parameters]

    return step
