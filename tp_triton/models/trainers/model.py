"""The attributes that trainers read on a model, to learn how it is spread over the ranks."""

from itertools import islice
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.models.trainers import accelerator, layout, trainer
from tp_triton.nn.callers import callers, calling_method


class Trainable(nn.Module):
    """Stock trainers save from their first rank alone, and count a group's batch once for each of its ranks. They offer
    a model no hook for either, so each is given its mixin at the moment that it first asks about the model.
    """

    tp_mesh: DeviceMesh | None = None
    tp_ranks = 0  # none in a new instance of the class, which is dense

    @property
    def tp_size(self) -> int | None:
        """The ranks in the model's tensor-parallel group, as transformers and accelerate ask for them."""
        asking = calling_method("transformers.trainer", "Trainer") if self.tp_ranks else None
        if asking and "accelerator" not in vars(asking["self"]):
            trainer.adopt(asking["self"], self.tp_mesh)
            return None  # or it would look for the rest in the model's config. The mixin tells its accelerator.
        return vars(self).get("tp_size", self.tp_ranks or getattr(super(), "tp_size", None))

    @tp_size.setter
    def tp_size(self, value: Any) -> None:
        vars(self)["tp_size"] = value

    @property
    def hf_device_map(self) -> Any:
        """The first thing that `Accelerator.prepare` and `prepare_model` look for, in a helper of theirs."""
        if self.tp_mesh and (asking := calling_method("accelerate.accelerator", "Accelerator")):
            evaluates = any(frame.f_locals.get("evaluation_mode") for frame in islice(callers(), 2))
            accelerator.adopt(asking["self"], self, self.tp_mesh, trains=not evaluates)
        if "hf_device_map" not in vars(self):
            raise AttributeError("hf_device_map")
        return vars(self)["hf_device_map"]

    @hf_device_map.setter
    def hf_device_map(self, value: Any) -> None:
        vars(self)["hf_device_map"] = value

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> Any:
        if self.tp_mesh and calling_method("torch.nn.parallel.distributed", "DistributedDataParallel"):
            raise ValueError(f"DistributedDataParallel cannot hold a sharded model. {layout.USE_FSDP}")
        return vars(self).get("_ddp_params_and_buffers_to_ignore", ())

    @_ddp_params_and_buffers_to_ignore.setter
    def _ddp_params_and_buffers_to_ignore(self, value: Any) -> None:
        vars(self)["_ddp_params_and_buffers_to_ignore"] = value
