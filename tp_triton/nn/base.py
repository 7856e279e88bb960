"""What every module shares: its mesh, its settings, and parameters that are made whole and then sliced."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton import private
from tp_triton.comm import agreement
from tp_triton.comm.link import link_named
from tp_triton.nn.peft_guard import guard_against_late_adapters
from tp_triton.nn.state import shard_dense_entries
from tp_triton.ops.options import Options
from tp_triton.sharding import Split, local

Device = torch.device | str | int | None
_SETTINGS = ("chunks", "sequence_parallel", "reduce_dtype")
_REDUCE_DTYPES = (None, torch.float32, torch.bfloat16, torch.float16)


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} must be a positive integer, not {size!r}")


def check_probability(p: Any) -> None:
    if not isinstance(p, int | float) or not 0 <= p <= 1:
        raise ValueError(f"dropout must be a probability between 0 and 1, not {p!r}")


def locate(mesh: DeviceMesh | None) -> tuple[str, int, int]:
    """The name of the mesh's group, which is empty for one rank; its size; and this rank's place in it."""
    if mesh is None:
        return "", 1, 0
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh or None, not {type(mesh).__name__}: see init_device_mesh")
    if mesh.ndim != 1:
        raise ValueError(f"the mesh must be 1-D, not of shape {tuple(mesh.shape)}: pass one axis, such as mesh['tp']")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {mesh.get_rank()} is not in {mesh}")
    return mesh.get_group().group_name if mesh.size() > 1 else "", mesh.size(), mesh.get_local_rank()


class ParallelModule(nn.Module):
    """`chunks`, `sequence_parallel` and `reduce_dtype` can be set later too, and then reach the layers inside."""

    chunks: int | None
    sequence_parallel: bool
    reduce_dtype: torch.dtype | None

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
        self.profile = agreement.agreed_profile(mesh.get_group(), mesh.device_type) if mesh and self.group else ""
        self.splits: dict[str, Split] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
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
        return {name: getattr(self, name) for name in ("mesh", *_SETTINGS)}

    def _options(self, **more: Any) -> Options:
        return Options(
            self.group, self.ranks, self.profile, self.chunks, self.sequence_parallel, self.reduce_dtype, **more
        )

    def _can_fuse(self, child: nn.Module, kind: type) -> bool:
        """Whether using the child's weights directly does all that calling it would. If not, it has to be called."""
        return (
            type(child) is kind
            and not private.has_hooks(child)
            and "forward" not in child.__dict__
            and (child.chunks, child.sequence_parallel, child.reduce_dtype)
            == (self.chunks, self.sequence_parallel, self.reduce_dtype)
        )

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name in ("ranks", *_SETTINGS) if (value := getattr(self, name)))


class ShardedLayer(ParallelModule):
    """A module that holds slices of the parameters of one dense PyTorch layer."""

    def _dense(self, device: Device, dtype: torch.dtype | None) -> nn.Module:
        """That layer, freshly initialised. Drawing all of it makes the weights independent of the rank count."""
        raise NotImplementedError

    def _create(self, splits: dict[str, Split], device: Device, dtype: torch.dtype | None) -> None:
        if self.mesh and device is not None and torch.device(device).type not in ("meta", self.mesh.device_type):
            raise ValueError(f"device={device!r} does not match the mesh, which is on {self.mesh.device_type}")
        if self.mesh:
            guard_against_late_adapters()
        self.splits = splits
        self._adopt(self._dense(device, dtype))
        self._share_replicated()

    def _adopt(self, dense: nn.Module) -> None:
        for name, split in self.splits.items():
            parameter = getattr(dense, name, None)
            if parameter is not None:
                shard = split.distribute(split.from_dense(parameter), self.mesh)
                parameter = nn.Parameter(shard, parameter.requires_grad)
            self.register_parameter(name, parameter)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        weight: Any = self.weight
        state = self._dense(weight.device, weight.dtype).state_dict()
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

    def _operands(self) -> list[Any]:
        """This rank's weight and bias, as the ops take them."""
        return [self._local("weight"), self._local("bias")]

    def _local(self, name: str) -> Any:
        """This rank's part of a parameter. One that is not its share would give a wrong sum, so it is refused."""
        own = self._parameters  # quicker than getattr, which a parametrized weight needs
        parameter: Any = own[name] if name in own else getattr(self, name)
        split = self.splits[name]
        if parameter is None:
            return None
        if parameter.shape != split.shape or (self.ranks > 1 and not split.describes(parameter)):
            placed = getattr(parameter, "placements", "an ordinary tensor")
            raise ValueError(
                f"{type(self).__name__}.{name} must have shape {list(split.shape)}, split along dim {split.dim} over "
                f"{self.ranks} ranks, but is {list(parameter.shape)}, {placed}. Set dense values by load_state_dict."
            )
        return local(parameter)
