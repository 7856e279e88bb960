"""Other libraries with a sharded model: transformers' `Trainer`, TRL, accelerate, peft, and PyTorch's own wrappers.

None is imported by us. As the program imports one, a few of its methods are wrapped to look for a sharded model, and
for any other they do what they did. A trainer or an accelerator that finds one gets a subclass, and from then on sees
each tensor-parallel group as one process, by way of `processes`.
"""

from tp_triton import private
from tp_triton.imports import when_imported
from tp_triton.integrations import accelerator, adapter_state, generation_size, patches, peft, pytorch, trainer, trl
from tp_triton.models import shard

shard.INTEGRATIONS += [patches.require_wrapped, peft.apply]
when_imported("torch.nn.parallel.distributed", pytorch.guard_ddp)
when_imported("torch.distributed.fsdp", pytorch.guard_fully_shard)
when_imported("torch.distributed.pipelining.stage", private.zero_blank_stage_inputs)
when_imported("accelerate.accelerator", accelerator.watch)
when_imported("transformers.trainer", trainer.watch)
when_imported("transformers.training_args", generation_size.watch)
when_imported("peft", peft.watch)
when_imported("peft", adapter_state.watch)
when_imported("trl.trainer.utils", trl.watch_references)
