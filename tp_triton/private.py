"""Every private PyTorch name that the layers use, so that a new release has one file to break."""

import copy
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial, wraps
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._dynamo import eval_frame
from torch._library.effects import EffectType
from torch.distributed import _composable_state, _functional_collectives, _state_dict_utils
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._redistribute import redistribute_local_tensor
from torch.fx import traceback as fx_traceback
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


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


@contextmanager
def naming_local_groups(name: str) -> Iterator[None]:
    """For a group that only its members create. torch 2.11 hashes each one's count of groups, which may differ."""
    c10d: Any = dist.distributed_c10d
    usual = c10d._process_group_name
    c10d._process_group_name = lambda ranks, use_hashed_name: name if use_hashed_name else usual(ranks, False)
    try:
        yield
    finally:
        c10d._process_group_name = usual


def backend_of(group: dist.ProcessGroup, device: torch.device) -> Any:
    """What carries the group's tensors on that device, from under the wrapper of TORCH_DISTRIBUTED_DEBUG."""
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)


def collectives_started(group: dist.ProcessGroup) -> list[int]:
    """How many this rank has started on each of the group's backends, whoever asked for them."""
    backends = [backend_of(group, device) for device in group._device_types]
    return [backend._get_sequence_number_for_group() for backend in backends if backend.name() in ("gloo", "nccl")]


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


def without_storage(kind: Any, like: Tensor) -> Any:
    """A CPU tensor of the subclass `kind`, laid out as `like`, whose operators all go to `kind.__torch_dispatch__`."""
    return kind._make_wrapper_subclass(kind, like.shape, strides=like.stride(), dtype=like.dtype, device="cpu")


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Those that the operator changes in place."""
    given = {parameter.name: value for parameter, value in zip(op._schema.arguments, args)} | kwargs
    return [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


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


def hooks_of(module: nn.Module) -> tuple[Any, ...]:
    return module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks


_modules: Any = nn.modules.module
GLOBAL_HOOKS = (
    _modules._global_forward_hooks,
    _modules._global_forward_pre_hooks,
    _modules._global_backward_hooks,
    _modules._global_backward_pre_hooks,
)


def has_global_hooks() -> bool:
    """But for those of PyTorch's own tools, such as the FLOP counter, which only note which module is running."""
    but_from = ("torch.utils.module_tracker", "torch.distributed._tools")
    hooks = [hook for table in GLOBAL_HOOKS for hook in table.values()]
    return not all([str(getattr(hook, "__module__", "")).startswith(but_from) for hook in hooks])


def share_forward_hooks(source: nn.Module, target: nn.Module) -> None:
    """In one dict, so that the handles of the source's hooks still remove them."""
    target._forward_hooks = source._forward_hooks


# Every initialiser that scales by a weight's fan in or fan out asks this function.
fans: Callable[[Tensor], tuple[int, int]] = nn.init._calculate_fan_in_and_fan_out


def result_shape(node: Any, number: int) -> tuple[int, ...]:
    """Of the tensor that an autograd node's forward pass gave as that result."""
    return tuple(node._input_metadata[number].shape)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


class _LocalPart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: DTensor) -> Tensor:
        ctx.tensor, ctx.spec, ctx.version = tensor, tensor._spec, tensor._version
        ctx.set_materialize_grads(False)
        return tensor._local_tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        if ctx.tensor._version != ctx.version:  # the local tensor's version misses a write to an alias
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
    if not torch.is_grad_enabled():
        return tensor._local_tensor
    if not tensor.requires_grad:
        return tensor._local_tensor.detach()
    return _LocalPart.apply(tensor) if tensor.is_contiguous() else tensor.to_local()


def own_part(tensor: DTensor) -> Tensor:
    """The local tensor itself, unseen by autograd."""
    return tensor._local_tensor


def take_own_part(tensor: DTensor, other: DTensor) -> None:
    """What setting `.data` leaves undone. FSDP2 gathers from a view that it took earlier, so it takes another."""
    tensor._local_tensor, tensor._spec = other._local_tensor, other._spec
    for state in list(_composable_state._module_state_mapping.values()) if tensor.device_mesh.ndim > 1 else ():
        groups = getattr(state(), "_fsdp_param_groups", None) or [getattr(state(), "_fsdp_param_group", None)]
        for held in (held for group in groups if group for held in group.fsdp_params if held.sharded_param is tensor):
            if getattr(held._module_info.module, held._module_info.param_name) is not tensor:
                held.to_sharded()
            tensor._local_tensor = tensor._local_tensor.contiguous()
            with torch.no_grad():
                held.reset_sharded_param()


def is_parameter(tensor: Any) -> bool:
    """For a DTensor, and quicker than `isinstance`."""
    return getattr(tensor, "_is_param", False)


def set_mesh(tensor: DTensor, mesh: DeviceMesh) -> None:
    tensor._spec = copy.copy(tensor._spec)
    tensor._spec.mesh = mesh


def unequal_copy(mesh: DeviceMesh, number: int) -> DeviceMesh:
    """It equals only the copies with that number, so DTensor's caches never put a live mesh in its place."""
    mesh = copy.copy(mesh)
    vars(mesh).update(_thread_id=-1 - number, _hash=None)
    return mesh


_dispatcher: Any = DTensor._op_dispatcher
# DTensor dispatches in C++. It calls the first if arguments have to move, and the second after an operator that writes.
compute_locally = type(_dispatcher)._dispatch_get_local_results_slow_path
finish_operator = type(_dispatcher)._dispatch_fast_path_python_tail
read_number = torch.ops.aten._local_scalar_dense.default  # behind `item`, `float`, `int` and `bool`
broadcast_state = _state_dict_utils._broadcast_tensors
set_pickled_state: Callable[[Any, Any], Any] = torch._utils._set_obj_state
tracing: Callable[[], bool] = _functional_collectives._are_we_tracing


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def handle_operator(op: Any, handler: Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
    """On all DTensors, `handler` runs in place of the operator."""
    _dispatcher._custom_op_handlers[op] = handler
    torch._C._clear_DTensor_sharding_propagator_cache()


def dispatch_as_usual(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What DTensor would have done without a handler."""
    call = _dispatcher.unwrap_to_op_info(op, args, kwargs)
    _dispatcher.sharding_propagator.propagate(call)
    results, mesh = _dispatcher._dispatch_get_local_results_slow_path(op, args, call), call.compute_mesh
    taking_part, in_place = mesh.get_coordinate() is not None, op._schema.name.endswith("_")
    if not in_place and op is not torch.ops.aten.equal.default:
        return _dispatcher.wrap(results, call.output_sharding.output_spec)
    return _dispatcher._dispatch_fast_path_python_tail(
        op, args, kwargs, mesh, call.output_sharding, results, taking_part, in_place, False
    )


class Move(NamedTuple):
    tensor: DTensor
    placements: tuple[Placement, ...]  # that the operator needs it in


def _needed_specs(call: Any) -> list[Any]:
    return tree_leaves(call.output_sharding.redistribute_schema.args_schema)


def moves_for(args: tuple[Any, ...], call: Any) -> list[Move]:
    """The arguments that `compute_locally` is about to redistribute."""
    if not call.output_sharding.needs_redistribute:
        return []
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    specs = [leaf for leaf in _needed_specs(call) if isinstance(leaf, DTensorSpec)]
    pairs = [(tensor, spec.placements) for tensor, spec in zip(tensors, specs) if isinstance(tensor, DTensor)]
    return [Move(tensor, placements) for tensor, placements in pairs if tensor.placements != placements]


def moved_first_argument(tensor: DTensor, call: Any) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """After `compute_locally`: the local tensor that it computed on, and the function that moves such a one back."""
    moved = DTensorSpec(tensor.device_mesh, _needed_specs(call)[0].placements, tensor._spec.tensor_meta)
    return call.local_args[0], partial(redistribute_local_tensor, current_spec=moved, target_spec=tensor._spec)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)


around_clipping_norm = partial(_wrap, nn.utils.clip_grad, "_get_total_norm")  # as `clip_grad_norm_` calls it
around_optimizer_load = partial(_wrap, torch.optim.Optimizer, "load_state_dict")


def zero_blank_stage_inputs(stages: Any) -> None:
    """In torch 2.14, `torch.distributed.pipelining.stage` finds a stage's shapes from uninitialised inputs.

    That differs between a group's ranks, which would be taken for different batches.
    """

    def to_tensor(original: Callable[..., Tensor], stage: Any, given: Any) -> Tensor:
        made = original(stage, given)
        if not isinstance(given, Tensor):
            made.detach().zero_()
        return made

    if hasattr(stages.PipelineStage, "_to_tensor"):
        _wrap(stages.PipelineStage, "_to_tensor", to_tensor)


def never_compile(function: Callable[..., Any]) -> None:
    """`torch.compiler.disable`, as a mark on the function's code and not as a wrapper that each call pays for."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def constant_when_compiled(function: Callable[..., bool]) -> Callable[..., bool]:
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
    _order_collectives(graph, call)
    return result


def _order_collectives(graph: Any, call: Any) -> None:
    """Keeps PyTorch's own collectives, such as a program's all-reduce of its loss, on their side of `call`."""
    from torch._inductor import ir

    def sends(operation: Any) -> bool:
        return isinstance(operation, ir._CollectiveKernel) and not isinstance(operation, ir._WaitKernel)

    def register_operation(operation: Any) -> str:
        name = type(graph).register_operation(graph, operation)
        if sends(operation):
            graph.additional_buffer_deps[name].add(call.get_name())
        return name

    earlier = [operation.get_name() for operation in graph.operations if sends(operation)]
    graph.additional_buffer_deps[call.get_operation_name()].update(earlier)
    graph.register_operation = register_operation  # for those that are lowered later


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


# Inside, no dispatch mode sees an op. A selective checkpoint expects both of its passes to run the same ones.
unwatched: Callable[[], Any] = torch._C._DisableTorchDispatch

# These are read at every call of a layer, so they are not wrapped.
dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
function_modes: Callable[[], int] = torch._C._len_torch_function_stack
profiling: Callable[[], bool] = torch.autograd._profiler_enabled
fp32_precision: Callable[[], str] = partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")


def function_modes_but_device() -> bool:
    """`torch.set_default_device` is a function mode too."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(mode).__module__ != "torch.utils._device" for mode in modes)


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


def allocator_settings() -> str:
    """What the program has set since it started, or else the environment. torch 2.11 can tell only the second."""
    found = getattr(torch._C, "_accelerator_getAllocatorSettings", str)()
    return found or os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def sm_carveout() -> int:
    """The SMs that PyTorch has been told to keep persistent kernels off, for collectives such as FSDP2's."""
    return max(0, torch._C._get_sm_carveout_experimental() or 0)


def spin(cycles: int) -> None:
    """Keeps the current CUDA stream busy for that many clock cycles."""
    torch.cuda._sleep(cycles)
