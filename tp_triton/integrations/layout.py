"""Whether accelerate's view of the ranks fits a model's mesh. Each check raises on all ranks or on none."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from tp_triton.integrations.state import reshard

USE_FSDP = (
    "For data parallelism, make mesh = init_device_mesh(device, (dp, tp), mesh_dim_names=('dp', 'tp')), and shard the "
    "model over mesh['tp']. A Trainer or an Accelerator then averages the gradients by itself. For FSDP2, call "
    "fully_shard(module, mesh=mesh['dp']) on each layer and then on the model."
)


def check_layout(accelerator: Any, mesh: DeviceMesh) -> None:
    """Raises unless the batches that accelerate hands out fit the model's mesh."""
    ranks, world, members = mesh.size(), dist.get_world_size(), mesh.mesh.tolist()
    if accelerator.distributed_type in ("FSDP", "DEEPSPEED", "MEGATRON_LM"):
        plugin = accelerator.distributed_type.value
        raise ValueError(f"accelerate's {plugin} plugin cannot take a sharded model. {USE_FSDP}")
    if accelerator.state.num_processes != world or accelerator.device.type != mesh.device_type:
        raise ValueError(
            f"accelerate runs {accelerator.state.num_processes} processes on {accelerator.device.type}, but the model "
            f"is one of {world} on {mesh.device_type}: start the program with torchrun, and pass cpu=True to "
            "Accelerator if and only if the mesh is of CPUs"
        )
    first = dist.get_rank() // ranks * ranks
    if world % ranks or members != list(range(first, first + ranks)):
        raise ValueError(
            f"accelerate gives one batch to each {ranks} consecutive ranks, but the model is sharded over {members} of "
            f"{world}: make the tensor-parallel axis the mesh's last"
        )


def check_averaged(model: nn.Module, mesh: DeviceMesh) -> None:
    """Each group has a batch of its own. FSDP2 averages the gradients of its parameters, and we those on `mesh`."""
    world = dist.get_world_size()
    reshard(model)
    for name, parameter in model.named_parameters():
        ranks = parameter.device_mesh.size() if isinstance(parameter, DTensor) else None
        if parameter.requires_grad and world > 1 and ranks not in (mesh.size(), world):
            raise ValueError(
                f"{name} is a DTensor neither of its group's {mesh.size()} ranks nor of all {world}, so nothing would "
                "keep it alike on them. Add a module before parallelize, and give fully_shard all the groups."
            )


def check_config(config: Any, ranks: int) -> None:
    """`config` is a `ParallelismConfig`, or None."""
    world = dist.get_world_size()
    told, others = (config.tp_size, config.cp_size * config.sp_size) if config else (1, 1)
    if told != ranks or others > 1:
        raise ValueError(
            f"the model is sharded over {ranks} ranks, but accelerate has parallelism_config={config}. Without one, "
            "prepare the model before its data loaders or together with them, and give a Trainer the model itself and "
            f"not model_init. Or pass ParallelismConfig(tp_size={ranks}, dp_shard_size={world // ranks}), which "
            "accelerate takes on GPUs only."
        )
