"""Other libraries' tensor parallelism, on our layer's weights. One that cannot run here raises.

Each has Q, K and V in one GEMM, and gate and up in one.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tp_triton as tp
from bench.common import layers, plain
from bench.common.plain import ROW_LAYERS
from bench.common.shapes import Shape


def dtensor(layer: str, shape: Shape, heads: int, ours: Any) -> nn.Module:
    state = {name: tensor.to(ours.mesh.device_type) for name, tensor in tp.full_state_dict(ours).items()}
    return distributed(plain.layer(layer, shape._replace(ranks=1), heads, plain.fused(state, ours.ranks)), ours.mesh)


def distributed(dense: nn.Module, mesh: DeviceMesh, rows: tuple[str, ...] = ROW_LAYERS) -> nn.Module:
    plan: dict[str, Any] = {
        name: RowwiseParallel() if name.endswith(rows) else ColwiseParallel() for name in plain.linears(dense)
    }
    return parallelize_module(dense, mesh, plan)


def async_tp(shape: Shape, ours: Any) -> Callable[[Tensor], Tensor]:
    """An MLP by the two ops that PyTorch's async TP compiles it to. It takes and returns a slice of the tokens."""
    import_module("torch.distributed._symmetric_memory")  # defines the ops
    mlp, group = plain.layer("mlp", shape, 1, layers.shard_state(ours)), ours.mesh.get_group().group_name

    def biased(product: Tensor, linear: nn.Linear) -> Tensor:
        return product if linear.bias is None else product + linear.bias

    def call(x: Tensor) -> Tensor:
        ops = torch.ops.symm_mem
        _, (product,) = ops.fused_all_gather_matmul(x[0], [mlp.fc1.weight.T], 0, group)
        hidden = mlp.activated(biased(product, mlp.fc1))
        return biased(ops.fused_matmul_reduce_scatter(hidden, mlp.fc2.weight.T, "sum", 0, group), mlp.fc2)[None]

    return call


def megatron(layer: str, shape: Shape, heads: int, ours: Any) -> nn.Module:
    """Megatron-Core's two linears in the plain layer's place."""
    from megatron.core import ModelParallelConfig, tensor_parallel

    mesh: DeviceMesh = ours.mesh
    module = plain.layer(layer, shape, heads, layers.shard_state(ours))
    for name, linear in plain.linears(module).items():
        config = ModelParallelConfig(
            tensor_model_parallel_size=mesh.size(),
            params_dtype=linear.weight.dtype,
            perform_initialization=False,
            use_cpu_initialization=True,
        )
        options = dict(config=config, init_method=None, bias=linear.bias is not None, tp_group=mesh.get_group())
        if name.endswith(ROW_LAYERS):
            sizes = linear.in_features * mesh.size(), linear.out_features
            theirs = tensor_parallel.RowParallelLinear(*sizes, input_is_parallel=True, skip_bias_add=False, **options)
        else:
            sizes = linear.in_features, linear.out_features * mesh.size()
            theirs = tensor_parallel.ColumnParallelLinear(*sizes, **options)
        theirs.weight, theirs.bias = linear.weight, linear.bias
        theirs.register_forward_hook(lambda _, inputs, output_and_bias: output_and_bias[0])
        module.set_submodule(name, theirs)
    return module
