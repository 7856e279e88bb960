"""Every private PyTorch name that the layers use, so that a new release has one file to break."""

import copy
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._library.effects import EffectType
from torch.distributed.tensor import DTensor
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode


def group_named(name: str) -> dist.ProcessGroup:
    return torch._C._distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


class _Ranks(dict[int, int]):
    """A dict that can be weakly referenced."""


def when_destroyed(group: dist.ProcessGroup, callback: Callable[[], None]) -> None:
    """`destroy_process_group` has no hook, but it drops the group's table of ranks, which nothing else holds."""
    tables = dist.distributed_c10d._world.pg_group_ranks
    if not isinstance(tables[group], _Ranks):
        tables[group] = _Ranks(tables[group])
    weakref.finalize(tables[group], callback).atexit = False


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """What carries the group's tensors on that device, from under the wrapper of TORCH_DISTRIBUTED_DEBUG."""
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def timeout_of(backend: Any) -> timedelta:
    return backend.options._timeout


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def unregistered_group(backend: Any, store: dist.Store, device: torch.device, name: str) -> dist.ProcessGroup:
    """A process group over `backend` that `torch.distributed` keeps no record of."""
    group: Any = dist.ProcessGroup(store, backend.rank(), backend.size())
    kind = getattr(dist.ProcessGroup.BackendType, backend.name().upper())
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    group._set_group_name(name)
    return group


def symmetric_empty(nbytes: int, device: torch.device) -> Tensor:
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.empty(nbytes, dtype=torch.uint8, device=device)


def symmetric_rendezvous(tensor: Tensor, group: dist.ProcessGroup) -> Any:
    """A collective. The result has `buffer_ptrs`, and a `multicast_ptr` that is 0 where there is no multicast."""
    from torch.distributed import _symmetric_memory

    return _symmetric_memory.rendezvous(tensor, group)


def has_hooks(module: nn.Module, but_from: tuple[str, ...] = ()) -> bool:
    """`but_from` names Python modules, or their packages, whose forward hooks do not count."""
    if module._backward_hooks or module._backward_pre_hooks:
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return not but_from or not all([str(getattr(hook, "__module__", "")).startswith(but_from) for hook in hooks])


def share_forward_hooks(source: nn.Module, target: nn.Module) -> None:
    """In one dict, so that the handles of the source's hooks still remove them."""
    target._forward_hooks = source._forward_hooks


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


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


def constant_when_compiled(function: Callable[[], bool]) -> Callable[[], bool]:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def exporting() -> bool:
    """In torch 2.11, Dynamo takes a traced call of `is_exporting` to be true under `torch.compile` too."""
    return torch.compiler.is_exporting()


@constant_when_compiled
def compiling_a_checkpoint() -> bool:
    """Whether Dynamo is tracing the inside of `torch.utils.checkpoint`."""
    tracing = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = tracing and getattr(tracing.tls, "current_tx", None)
    tracer = translator and translator.output.current_tracer
    while tracer and tracer.source_target is not torch.ops.higher_order.tag_activation_checkpoint:
        tracer = tracer.parent
    return bool(tracer)


def keep_in_order(op: Any, fake: Callable[..., Any]) -> None:
    """Registers `fake`, and makes compiled code call `op` exactly when eager code would, relative to all such ops.

    An ordered effect chains the calls, so that no pass over the graph can swap or delete one. That leaves two gaps.
    The partitioner could repeat one for activation checkpointing, if this rank's backward pass needs its result. So it
    is marked as saved, in both of the places that recomputation is decided in: the traced node's metadata, and a
    checkpoint's policy. And Inductor's scheduler loses the chain, which `_lower_in_order` gives back to it.
    """

    def saved_fake(*arguments: Any) -> Any:
        # Inductor runs the fake before it lowers a graph, and importing it any earlier would cost seconds.
        if lowerings := getattr(sys.modules.get("torch._inductor.lowering"), "lowerings", None):
            lowerings.setdefault(op, partial(_lower_in_order, op))
        if "recompute" in (meta := fx_traceback.get_current_meta()):
            meta["recompute"] = checkpoint.CheckpointPolicy.MUST_SAVE
        return fake(*arguments)

    def under_policy(mode: Any, *call: Any) -> Any:
        policy = mode.policy_fn
        if get_proxy_mode() is not None:  # an eager checkpoint repeats the same calls on every rank
            mode.policy_fn = lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE
        try:
            return mode.__torch_dispatch__(*call)
        finally:
            mode.policy_fn = policy

    torch.library.register_fake(op, saved_fake)
    torch.library._register_effectful_op(op, EffectType.ORDERED)
    torch.library.register_torch_dispatch(op, checkpoint._CachingTorchDispatchMode, under_policy)


def _lower_in_order(op: Any, *arguments: Any) -> Any:
    """Calls the op, after the ordered op before it.

    Inductor records that edge under a buffer's name and looks for it under an operation's (pytorch#189209), so its
    memory planning is free to swap the two.
    """
    from torch._inductor import ir, lowering
    from torch._inductor.virtualized import V

    graph, count = V.graph, len(V.graph.operations)
    result = lowering.fallback_handler(op, add_to_fallback_set=False)(*arguments)
    (call,) = [made for made in graph.operations[count:] if isinstance(made, ir.FallbackKernel)]
    if (before := graph.effectful_ops.get(EffectType.ORDERED)) is not None:
        graph.additional_buffer_deps[call.get_operation_name()].add(before.get_name())
    return result


class Watcher(TorchDispatchMode):
    """Sees each PyTorch op of this thread.

    Its base would also import the compiler, and set flags of the process that two threads can leave set for good.
    """

    def __enter__(self) -> Self:
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *error: Any) -> None:
        torch._C._pop_torch_dispatch_stack(None)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def mutates(op: Any) -> bool:
    return op._schema.is_mutable


# These are read at every call of a layer, so they are not wrapped.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
function_modes: Callable[[], int] = torch._C._len_torch_function_stack
profiling: Callable[[], bool] = torch.autograd._profiler_enabled
fp32_precision: Callable[[], str] = partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")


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


def sm_carveout() -> int:
    """The SMs that PyTorch has been told to keep persistent kernels off, for collectives such as FSDP2's."""
    return max(0, torch._C._get_sm_carveout_experimental() or 0)
