"""Evaluation on several groups, with each sample counted once."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.integrations.processes import one_process


class Unpadded:
    """Stands for a prepared loader whose samples do not divide among the groups.

    accelerate would fill the last step up with repeated samples, which count in the loss and the metrics, and under
    FSDP2 no group can sit a step out. So all the groups compute the batches that are left over, as one process.
    """

    def __init__(self, loader: Any, mesh: DeviceMesh) -> None:
        self.loader, self.mesh, self.shard = loader, mesh, loader.batch_sampler
        rows, step = [row for batch in self.shard.batch_sampler for row in batch], loader.total_batch_size
        share, end = step // self.shard.num_processes, len(rows) // step * step
        self.own = [rows[start : start + share] for start in range(self.shard.process_index * share, end, step)]
        size = whole_prompts(self.shard.batch_size, getattr(self.shard.batch_sampler.sampler, "mini_repeat_count", 1))
        self.left_over = [rows[start : start + size] for start in range(end, len(rows), size)]
        self.losses: list[tuple[Tensor, Tensor]] = []
        self.undo, self.in_left_over = ExitStack(), False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.own) + len(self.left_over)

    def __iter__(self) -> Iterator[Any]:
        as_given = dict(num_processes=1, process_index=0, batch_size=None, split_batches=False, even_batches=False)
        with self.undo:  # which the trainer also closes, since an error leaves this generator open
            self.undo.callback(vars(self.shard).update, dict(vars(self.shard)))
            vars(self.shard).update(as_given, batch_sampler=self.own + self.left_over)
            self.losses = []
            for step, batch in enumerate(self.loader):
                if step == len(self.own):
                    self.undo.enter_context(one_process(self.mesh))
                    self.loader.remainder = len(self.left_over[-1])  # to which `gather_for_metrics` cuts the last step
                self.in_left_over = step >= len(self.own)
                yield batch

    def weighted(self, loss: Tensor, tokens: Tensor) -> Tensor:
        """For a left-over batch's loss, which is a mean over its `tokens`.

        The trainer averages these by their rows. As one step they would be averaged by their tokens, so the last one
        makes up the difference.
        """
        self.losses.append((loss, tokens))
        if len(self.losses) < len(self.left_over):
            return loss
        mean = sum(each * count for each, count in self.losses) / sum(count for _, count in self.losses)
        short = sum((mean - each) * len(rows) for (each, _), rows in zip(self.losses, self.left_over))
        return loss + short / len(self.left_over[-1])


def whole_prompts(batch_size: int, repeats: int) -> int:
    """A batch size near that one. TRL repeats a prompt for each of its completions, and compares those in a batch."""
    return max(batch_size // repeats, 1) * repeats


def is_padded(loader: Any) -> bool:
    """Whether accelerate would repeat some of a prepared loader's samples."""
    from accelerate.data_loader import BatchSamplerShard

    shard = getattr(loader, "batch_sampler", None)
    if not isinstance(shard, BatchSamplerShard) or shard.drop_last or not shard.batch_size:
        return False
    sampler = getattr(shard.batch_sampler, "sampler", None)
    return sampler is not None and len(sampler) % loader.total_batch_size != 0
