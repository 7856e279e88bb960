"""Our layers at a benchmark's shape, and the calls of a layer that are timed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from bench.common import plain
from bench.common.shapes import ROPE_THETA, Shape
from tp_triton.sharding import local


def our_layer(layer: str, shape: Shape, heads: int = 1, mesh: DeviceMesh | None = None, **options: Any) -> Any:
    """`layer` is "mlp" or "block". With no mesh, it is as wide as one rank's shard."""
    torch.manual_seed(0)
    inner = shape.width if mesh is None else shape.intermediate
    options |= {"activation": shape.activation, "mesh": mesh}
    if layer == "block":
        parts = shape.ranks if mesh is None else 1
        options |= {"num_kv_heads": (shape.kv_heads or heads) // parts, "head_dim": shape.hidden // heads}
        options |= {"rope_theta": ROPE_THETA, "bias": False} if shape.gated else {}
        return tp.ParallelBlock(shape.hidden, heads // parts, inner, norm=shape.norm, gated=shape.gated, **options)
    return (tp.ParallelGatedMLP if shape.gated else tp.ParallelMLP)(shape.hidden, inner, **options)


def shard_state(ours: Any) -> dict[str, Tensor]:
    """This rank's slices, for a plain layer."""
    return plain.fused({name: local(parameter).detach() for name, parameter in ours.named_parameters()})


def plain_shard(layer: str, shape: Shape, heads: int, ours: Any, dtype: torch.dtype) -> Any:
    """With the weights of `ours`. A row layer's bias counts once, so only the first rank keeps it."""
    once = tuple(f"{name}.bias" for name in plain.ROW_LAYERS) if ours.rank else ()
    state = {name: (t.zero_() if name.endswith(once) else t).to(dtype) for name, t in shard_state(ours).items()}
    return plain.layer(layer, shape, heads, state)


def finished(tensor: Any) -> Tensor:
    """DTensor's layers return before their collective ends, and wait when the result is first used."""
    return tensor.wait() if hasattr(tensor, "wait") else tensor


def inference(layer: Callable[[Tensor], Tensor], x: Tensor) -> Callable[[], dict[str, Tensor]]:
    return torch.no_grad()(lambda: {"output": finished(layer(x))})


def training(module: Any, x: Tensor, dy: Tensor) -> Callable[[], dict[str, Tensor]]:
    """Forward and backward. The step returns the output and every gradient."""
    names, leaves = zip(("input", x.detach().requires_grad_()), *module.named_parameters())
    names = tuple(f"{name}.grad" for name in names)

    def step() -> dict[str, Tensor]:
        y = module(leaves[0])
        output = finished(y).detach()
        dx, *d_parameters = torch.autograd.grad(y, leaves, dy)
        return {"output": output, **dict(zip(names, (finished(dx), *d_parameters)))}

    return step


def step(layer: Any, x: Tensor, dy: Tensor, train: bool) -> Callable[[], dict[str, Tensor]]:
    return training(layer, x, dy) if train else inference(layer, x)
