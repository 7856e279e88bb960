"""Every private PyTorch name that the layers use, so that a new release has one file to break."""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch.distributed.tensor import DTensor


def group_named(name: str) -> dist.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


class _LocalPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.tensor, ctx.spec, ctx.version = tensor, tensor._spec, tensor._version
        ctx.set_materialize_grads(False)
        return tensor._local_tensor.view_as(tensor._local_tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if ctx.tensor._version != ctx.version:  # autograd watches only the local tensor, whose version stands still
            raise RuntimeError(
                f"a parameter of shape {list(ctx.spec.shape)} has been modified by an inplace operation since the "
                "forward pass that used it: call backward before the optimizer's step"
            )
        if grad is None:
            return None
        spec, grad = ctx.spec, grad.contiguous()
        if grad.requires_grad:  # under create_graph
            return DTensor.from_local(grad, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride)
        return DTensor(grad, copy.copy(spec), requires_grad=False)


def local_part(tensor: DTensor) -> Tensor:
    """`to_local` for a sharded or replicated tensor, at a fraction of the host time."""
    if torch.compiler.is_compiling():
        return tensor.to_local()
    if (address := tensor.data_ptr()) and address != tensor.storage_offset() * tensor.itemsize:  # its own base is null
        raise ValueError(
            f"a distributed parameter's .data was set to an ordinary tensor of shape {list(tensor.shape)}, which "
            "DTensor ignores. Set dense values by load_state_dict."
        )
    if not torch.is_grad_enabled():
        return tensor._local_tensor
    if not tensor.requires_grad:
        return tensor._local_tensor.detach()
    return _LocalPart.apply(tensor) if tensor.is_contiguous() else tensor.to_local()


def never_compile(function: Callable[..., Any]) -> None:
    """`torch.compiler.disable`, as a mark on the function's code and not as a wrapper that each call pays for."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def profiling() -> bool:
    return torch.autograd._profiler_enabled()


def transforming() -> bool:
    """Whether forward-mode AD, a `torch.func` transform or `torch.jit.trace` is running."""
    forward_mode = torch.autograd.forward_ad._current_level >= 0
    return forward_mode or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails when the device gets to it, and the host does not wait for that."""
    torch._assert_async(condition, message)


def recording_gradients() -> torch._C._ForceDispatchKeyGuard:
    """Turns autograd back on inside an op, where the dispatcher has turned it off."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
