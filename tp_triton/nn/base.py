"""What every module shares: its mesh, its settings, and parameters that are drawn in full and then sliced."""

from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_triton.comm.groups import link_named, locate
from tp_triton.nn import checkpoints, initialisers, optimizers
from tp_triton.nn.guards import draws, files, meshes, reads, replaced, views, writes
from tp_triton.nn.layouts import enlist, has_unasked_axes, splits_of
from tp_triton.nn.state import fill_from_first_rank, shard_dense_entries, shard_of_first_rank
from tp_triton.sharding import Split, lay_out, local

Device = torch.device | str | int | None
SETTINGS = ("chunks", "sequence_parallel", "reduce_dtype")
_REDUCE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")


def check_probability(p: Any) -> None:
    if not isinstance(p, int | float) or not 0 <= p <= 1:
        raise ValueError(f"dropout must be a probability between 0 and 1, not {p!r}")


@cache
def _install_guards() -> None:
    """Once a process."""
    for guards in (draws, files, reads, views, writes):
        guards.install()


def watch_layouts(module: nn.Module) -> None:
    """Has tensor methods, initialisers, checkpoints and optimizers treat its own parameters as the dense ones."""
    for name, parameter in module.named_parameters(recurse=False):
        replaced.remember(parameter, module, name)
        optimizers.watch_optimizers()
        if isinstance(parameter, DTensor):
            meshes.claim(parameter.device_mesh)
            _install_guards()
            initialisers.extend_initialisers()
    if splits := splits_of(module):
        enlist(module)
    if any(split.with_axes.dense_shape for split in splits.values()):
        initialisers.extend_initialisers()
        checkpoints.extend_load_planner()
    if has_unasked_axes(module):
        optimizers.watch_parents()


class ParallelModule(nn.Module):
    """`chunks`, `sequence_parallel` and `reduce_dtype` can be set later too, and then reach the layers inside."""

    chunks: int | None
    sequence_parallel: bool
    reduce_dtype: torch.dtype | None
    unfusable_options: tuple[str, ...] = ()  # attributes that only the module's own forward applies
    changes: ClassVar[int] = 0  # to any module's settings or such options, after which fusing is decided anew

    def __init__(
        self,
        mesh: DeviceMesh | None,
        chunks: int | None = None,
        sequence_parallel: bool = False,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)  # not `super()`, which for the linears is nn.Linear and would allocate
        self.chunks, self.sequence_parallel, self.reduce_dtype = chunks, sequence_parallel, reduce_dtype
        self.mesh = mesh
        self.group, self.ranks, self.rank = locate(mesh)
        link_named(self.group)  # made here, where the ranks meet on the host, and not in a first forward pass
        self.splits: dict[str, Split] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in SETTINGS or name in self.unfusable_options:
            ParallelModule.changes += 1
        if name in SETTINGS:
            if name == "chunks" and value is not None:
                check_sizes(chunks=value)
                value = int(value)
            if name == "sequence_parallel" and not isinstance(value, bool):
                raise ValueError(f"sequence_parallel must be True or False, not {value!r}")
            if name == "reduce_dtype" and value not in _REDUCE_DTYPES:
                raise ValueError(f"reduce_dtype must be one of {_REDUCE_DTYPES}, not {value!r}")
            for module in self.modules():
                if isinstance(module, ParallelModule):
                    module.__dict__[name] = value
        else:
            super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        """Draws the weights of the layers inside anew, as the constructor does. A collective."""
        layers: list[Any] = list(self.children())
        for layer in layers:
            layer.reset_parameters()

    def _settings(self) -> dict[str, Any]:
        """For the constructors of the layers inside."""
        return {name: getattr(self, name) for name in ("mesh", *SETTINGS)}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name in ("ranks", *SETTINGS) if (value := getattr(self, name)))


class ShardedLayer(ParallelModule):
    """A module that holds slices of the parameters of one dense PyTorch layer."""

    dense_shapes: bool | None = False  # as `lay_out` takes it

    def _dense(self, device: Device, dtype: torch.dtype | None) -> nn.Module:
        """That layer, freshly initialised. Drawing all of it makes the weights independent of the rank count."""
        raise NotImplementedError

    def _create(self, splits: dict[str, Split], device: Device, dtype: torch.dtype | None) -> None:
        self._check_device(device)
        self.splits = lay_out(splits, self.ranks, self.dense_shapes, type(self).__name__)
        self._adopt(self._dense(device, dtype))
        watch_layouts(self)

    def _check_device(self, device: Device) -> None:
        if self.mesh and device is not None and torch.device(device).type not in ("meta", self.mesh.device_type):
            raise ValueError(f"device={device!r} does not match the mesh, which is on {self.mesh.device_type}")

    def _adopt(
        self, dense: Any, device: Device = None, dtype: torch.dtype | None = None, bias: bool | None = None
    ) -> None:
        """Copies this rank's slices of the first rank's `dense`. A collective, unless that is on the meta device.

        `bias=False` leaves the bias out, and True adds one of zeros if there is none.
        """
        self._check_device(device)
        if dense.weight.is_meta and device is not None and torch.device(device).type != "meta":
            raise ValueError(f"device={device!r} needs values to copy, but the dense layer is on the meta device")
        self._require_same_layer(dense, bias)
        for name, split in self.splits.items():
            parameter = getattr(dense, name, None)
            if name == "bias" and bias is not None and (parameter is not None) != bool(bias):
                zeros = nn.Parameter(dense.weight.new_zeros(len(dense.weight)), dense.weight.requires_grad)
                parameter = zeros if bias else None
            if parameter is not None:
                # On a mesh, only the slice goes to the device.
                place = device if self.mesh is None or device is None or torch.device(device).type == "meta" else None
                shard = shard_of_first_rank(split.from_dense(parameter).to(place), split, self.mesh)
                replaced.remember(parameter, self, name, copied=True)
                parameter = nn.Parameter(shard.to(dtype or shard.dtype), parameter.requires_grad)
                replaced.remember(parameter, self, name)
            self.register_parameter(name, parameter)

    def _require_same_layer(self, dense: Any, bias: bool | None) -> None:
        """The first rank is about to send its slices, and ranks that expect other sizes would hang or crash."""
        if (link := link_named(self.group)).health and not dense.weight.is_meta:
            outline = [(name, list(p.shape), p.dtype) for name, p in dense.named_parameters(recurse=False)]
            link.require_alike(f"a new {type(self).__name__}", {"the parameters": (outline, bias)})

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws the dense layer's values anew, and takes this rank's slices of the first rank's. A collective."""
        weight: Any = self.weight
        if weight.is_meta:
            return
        state = self._dense(weight.device, weight.dtype).state_dict()
        if self.splits["weight"].with_axes.transposed:
            state["weight"] = state["weight"].T
        for name, parameter in self.named_parameters(recurse=False):
            fill_from_first_rank(parameter, self.splits[name].from_dense(state[name]).to(parameter.dtype))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any, **named: Any) -> None:
        shard_dense_entries(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *rest, **named)

    def _local(self, name: str) -> Any:
        """This rank's part of a parameter. One that is not its share would give a wrong sum, so it is refused."""
        own = self._parameters  # quicker than getattr, which a parametrized weight needs
        parameter: Any = own[name] if name in own else getattr(self, name)
        if parameter is None:
            return None
        split = self.splits[name]
        if parameter.shape != split.shape or (self.ranks > 1 and not split.describes(parameter)):
            placed = getattr(parameter, "placements", "an ordinary tensor")
            raise ValueError(
                f"{type(self).__name__}.{name} must have shape {list(split.shape)}, split along dim {split.dim} over "
                f"{self.ranks} ranks, but is {list(parameter.shape)}, {placed}. Set dense values by load_state_dict."
            )
        return local(parameter)
