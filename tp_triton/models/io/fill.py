"""A dense model's tensors into a sharded model. The files are memory-mapped, so a rank reads only its slices' pages."""

import gc
import zlib
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from tp_triton.comm.agreement import exchange_over, failing_together, has_peers
from tp_triton.models.compat import INITIALISED, import_transformers
from tp_triton.models.io.deferred import Deferred, is_stored, values_of
from tp_triton.nn.state import dense_shape, shard_like, split_of
from tp_triton.sharding import local

_BYTES_A_BROADCAST = 2**25


class _Step(NamedTuple):
    names: list[str]  # of one tensor of the model
    value: Tensor  # dense
    unties: bool  # The tensor has other names too, which get another value.


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """All its parameters and buffers, by each of their names."""
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))


def take_values(model: nn.Module) -> dict[str, Tensor]:
    """Returns a dense model's tensors, and leaves it on the meta device with its ties."""
    values, blanks = tensors_of(model), dict[int, Tensor]()
    for name, value in values.items():
        if id(value) not in blanks:
            blank = torch.empty(value.shape, dtype=value.dtype, device="meta")
            blanks[id(value)] = nn.Parameter(blank, value.requires_grad) if isinstance(value, nn.Parameter) else blank
        setattr(*_place(model, name), blanks[id(value)])
    return values


@torch.no_grad()
def fill(
    model: nn.Module,
    values: dict[str, Tensor],
    mesh: DeviceMesh | None,
    source: Any,
    bar: bool = False,
    device: str | None = None,
) -> None:
    """Gives the named tensors their dense `values`, and empties that dict. A collective.

    A misfit raises before the model is touched. `bar` shows the progress. With no mesh, tensors that are on the meta
    device go to `device`, or to the CPU.
    """
    with failing_together(mesh, f"load {source}"):
        steps = _steps(model, values, source)
    values.clear()
    _share_what_is_not_stored(steps, mesh, source)
    checksum = 0
    with failing_together(mesh, f"load {source}"):
        turns = range(len(steps))
        steps.reverse()
        for _ in import_transformers().logging.tqdm(turns, desc="Loading shards") if bar else turns:
            sample = _carry_out(model, steps.pop(), mesh.device_type if mesh else device or "cpu")
            checksum = zlib.crc32(repr(sample).encode(), checksum)
    # One host may have an older copy of the folder.
    if mesh and len(set(exchange_over(mesh.get_all_groups(), checksum, "the load"))) > 1:
        raise ValueError(f"the ranks found different values in {source}: give them all the same files, and load again")


def _place(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def _steps(model: nn.Module, values: dict[str, Tensor], source: Any) -> list[_Step]:
    by_tensor: dict[int, list[_Step]] = {}
    tensors = tensors_of(model)
    # What the files hold comes first, so that it wins over what was drawn for another name of the same tensor.
    for name in sorted(filter(values.__contains__, tensors), key=lambda name: not is_stored(values[name])):
        tensor, value = tensors[name], values[name]
        if value.shape != (shape := dense_shape(tensor, split_of(*_place(model, name)))):
            raise ValueError(f"{name} has shape {list(value.shape)} in {source}, and {list(shape)} in the model")
        steps = by_tensor.setdefault(id(tensor), [])
        for step in steps:
            if step.value is value or not is_stored(value) or torch.equal(step.value, value):
                step.names.append(name)
                break
        else:
            if steps and (obstacle := _against_untying(model, tensor)):
                raise ValueError(
                    f"{steps[0].names[0]} and {name} are tied in the model, and differ in {source}, so they must "
                    f"become two parameters: load the model before {obstacle}, or by tp_triton.from_pretrained"
                )
            steps.append(_Step([name], value, unties=bool(steps)))
    return [step for steps in by_tensor.values() for step in steps]


def _against_untying(model: nn.Module, tensor: Tensor) -> str | None:
    """What has a list of the model's parameters, and would never train a new one."""
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        return "fully_shard"
    if not tensor.is_meta:
        optimizers = (each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer))
        groups = [group for optimizer in optimizers for group in getattr(optimizer, "param_groups", ())]
        if any(parameter is tensor for group in groups for parameter in group["params"]):
            return "making its optimizer"
    return None


def _share_what_is_not_stored(steps: list[_Step], mesh: DeviceMesh | None, source: Any) -> None:
    """What the checkpoint lacks was drawn by each rank, from its own generator. All take the first rank's."""
    if mesh is None:
        return
    outline = [(step.names, step.value.shape, step.value.dtype, is_stored(step.value)) for step in steps]
    if len(set(exchange_over(mesh.get_all_groups(), zlib.crc32(repr(outline).encode()), "the load"))) > 1:
        raise ValueError(f"the ranks found different tensors in {source}: give them all the same files")
    groups = [group for group in mesh.get_all_groups() if has_peers(group) and group.size() > 1]
    for place, step in enumerate(steps):
        if groups and step.value.numel() and not is_stored(step.value):
            value = values_of(step.value).detach().contiguous()
            for piece in value.view(-1).view(torch.uint8).split(_BYTES_A_BROADCAST):
                sent = piece.to(mesh.device_type)
                for group in groups:
                    dist.broadcast(sent, group=group, group_src=0)
                piece.copy_(sent)
            steps[place] = step._replace(value=value)


def _carry_out(model: nn.Module, step: _Step, device: str) -> list[Any]:
    """Returns a few of the dense values, by which the ranks can tell whether they read the same checkpoint."""
    places = [_place(model, name) for name in step.names]
    tensor = getattr(*places[0])
    dense = step.value.reader()() if isinstance(step.value, Deferred) else step.value.detach()
    value = shard_like(dense, *places[0]).to(step.value.dtype).to(tensor.dtype)
    if tensor.is_meta or step.unties:
        if not isinstance(value, DTensor):
            device = device if tensor.is_meta else tensor.device
            value = value.to(device, copy=True, memory_format=torch.contiguous_format)
        value = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
        if step.unties:
            tensor = value
            for owner, key in places:
                setattr(owner, key, tensor)
        else:  # in place, for every module that holds it
            torch.utils.swap_tensors(tensor, value)
    else:
        local(tensor).copy_(local(value))
    for marked in (tensor, *(owner for owner, _ in places)):
        setattr(marked, INITIALISED, True)
    return _sample(torch.atleast_1d(dense))


def _sample(dense: Tensor) -> list[Any]:
    """From the middle, since an embedding's first row may be zeros."""
    return dense[tuple(size // 2 for size in dense.shape[:-1])][:8].tolist() if dense.numel() else []
