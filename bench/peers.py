"""Other libraries' tensor parallelism, on our layer's weights. One that cannot run here raises."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tp_triton as tp
from bench.layers import ROW_LAYERS, plain_layer
from bench.shapes import Shape
from tp_triton.compute.fallback import activate
from tp_triton.sharding import local


def _linears(module: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, nn.Linear)}


def dtensor(layer: str, shape: Shape, heads: int, ours: Any) -> nn.Module:
    state = {name: tensor.to(ours.mesh.device_type) for name, tensor in tp.full_state_dict(ours).items()}
    dense = plain_layer(layer, shape._replace(ranks=1), heads, state)
    plan: dict[str, Any] = {
        name: RowwiseParallel() if name.endswith(ROW_LAYERS) else ColwiseParallel() for name in _linears(dense)
    }
    return parallelize_module(dense, ours.mesh, plan)


def async_tp(ours: Any) -> Callable[[Tensor], Tensor]:
    """An MLP by the two ops that PyTorch's async TP compiles it to. It takes and returns a slice of the tokens."""
    import_module("torch.distributed._symmetric_memory")  # defines the ops
    *columns, row = [(local(layer.weight), local(layer.bias)) for layer in ours.children()]

    def biased(product: Tensor, bias: Tensor | None) -> Tensor:
        return product if bias is None else product + bias

    def call(x: Tensor) -> Tensor:
        ops = torch.ops.symm_mem
        _, products = ops.fused_all_gather_matmul(x[0], [weight.T for weight, _ in columns], 0, ours.group)
        pre, *up = (biased(product, bias) for product, (_, bias) in zip(products, columns))
        hidden = activate(pre, ours.activation)
        hidden = hidden * up[0] if up else hidden
        return biased(ops.fused_matmul_reduce_scatter(hidden, row[0].T, "sum", 0, ours.group), row[1])[None]

    return call


def megatron(layer: str, shape: Shape, heads: int, ours: Any) -> nn.Module:
    """Megatron-Core's two linears in the plain layer's place."""
    from megatron.core import ModelParallelConfig, tensor_parallel

    mesh: DeviceMesh = ours.mesh
    state = {name: local(parameter).detach() for name, parameter in ours.named_parameters()}
    module = plain_layer(layer, shape, heads, state)
    for name, linear in _linears(module).items():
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
