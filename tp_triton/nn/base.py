"""What every module shares: its mesh, its settings, and parameters that are made whole and then sliced."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm.groups import link_named, locate
from tp_triton.nn.fsdp_guard import GuardsItsMesh
from tp_triton.nn.peft_guard import guard_against_late_adapters
from tp_triton.nn.state import shard_dense_entries
from tp_triton.ops.parallel import Parallel
from tp_triton.sharding import Split, local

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


class ParallelModule(nn.Module):
    """`chunks`, `sequence_parallel` and `reduce_dtype` can be set later too, and then reach the layers inside."""

    chunks: int | None
    sequence_parallel: bool
    reduce_dtype: torch.dtype | None
    unfusable_options: tuple[str, ...] = ()  # attributes that only the module's own forward honours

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

    def _settings(self) -> dict[str, Any]:
        """For the constructors of the layers inside."""
        return {name: getattr(self, name) for name in ("mesh", *SETTINGS)}

    def _parallel(self, *widths: int) -> Parallel:
        return Parallel(self.group, self.ranks, list(widths), self.chunks, self.sequence_parallel, self.reduce_dtype)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name in ("ranks", *SETTINGS) if (value := getattr(self, name)))


class ShardedLayer(ParallelModule, GuardsItsMesh):
    """A module that holds slices of the parameters of one dense PyTorch layer."""

    def _dense(self, device: Device, dtype: torch.dtype | None) -> nn.Module:
        """That layer, freshly initialised. Drawing all of it makes the weights independent of the rank count."""
        raise NotImplementedError

    def _create(self, splits: dict[str, Split], device: Device, dtype: torch.dtype | None) -> None:
        self._check_device(device)
        if self.mesh:
            guard_against_late_adapters()
        self.splits = splits
        self._adopt(self._dense(device, dtype))
        self._share_replicated()

    def _check_device(self, device: Device) -> None:
        if self.mesh and device is not None and torch.device(device).type not in ("meta", self.mesh.device_type):
            raise ValueError(f"device={device!r} does not match the mesh, which is on {self.mesh.device_type}")

    def _adopt(
        self, dense: Any, device: Device = None, dtype: torch.dtype | None = None, bias: bool | None = None
    ) -> None:
        """Copies this rank's slices. `bias=False` leaves the bias out, and True adds one of zeros if there is none."""
        self._check_device(device)
        if dense.weight.is_meta and device is not None and torch.device(device).type != "meta":
            raise ValueError(f"device={device!r} needs values to copy, but the dense layer is on the meta device")
        for name, split in self.splits.items():
            parameter = getattr(dense, name, None)
            if name == "bias" and bias is not None and (parameter is not None) != bool(bias):
                zeros = nn.Parameter(dense.weight.new_zeros(len(dense.weight)), dense.weight.requires_grad)
                parameter = zeros if bias else None
            if parameter is not None:
                # On a mesh, only the slice goes to the device.
                place = device if self.mesh is None or device is None or torch.device(device).type == "meta" else None
                shard = split.distribute(split.from_dense(parameter).to(place), self.mesh)
                parameter = nn.Parameter(shard.to(dtype or shard.dtype), parameter.requires_grad)
            self.register_parameter(name, parameter)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        weight: Any = self.weight
        state = self._dense(weight.device, weight.dtype).state_dict()
        if self.splits["weight"].transposed:
            state["weight"] = state["weight"].T
        shard_dense_entries(self, state, "")
        for name, parameter in self.named_parameters(recurse=False):
            parameter.copy_(state[name])
        self._share_replicated()

    @torch.no_grad()
    def _share_replicated(self) -> None:
        """Ranks that were seeded apart would otherwise start with different copies, and never meet."""
        for name, parameter in self.named_parameters(recurse=False):
            if self.group and self.splits[name].dim is None and not parameter.is_meta:
                link_named(self.group).run("broadcast", local(parameter))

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
