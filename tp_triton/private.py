"""Every private PyTorch name that the layers use, so that a new release has one file to break."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def group_named(name: str) -> dist.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def local_part(tensor: DTensor) -> Tensor:
    """`to_local`, which with gradients off only costs the host a view."""
    return tensor.to_local() if torch.is_grad_enabled() or torch.compiler.is_compiling() else tensor._local_tensor


def profiling() -> bool:
    return torch.autograd._profiler_enabled()


def transforming() -> bool:
    """Whether forward-mode AD or a `torch.func` transform is running."""
    return torch.autograd.forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fails when the device gets to it, and the host does not wait for that."""
    torch._assert_async(condition, message)


def recording_gradients() -> torch._C._ForceDispatchKeyGuard:
    """Turns autograd back on inside an op, where the dispatcher has turned it off."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, key))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)
