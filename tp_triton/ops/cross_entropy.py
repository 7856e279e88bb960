"""Cross entropy over logits `[tokens, this rank's classes]`. Three numbers a token travel, never the logits.

The result is each token's loss, in fp32 or wider, and zero where not counted.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.groups import link_named
from tp_triton.comm.link import Link
from tp_triton.compute import loss
from tp_triton.kernels.loss import Labels
from tp_triton.ops.checks import check_ids
from tp_triton.ops.library import Op, Results


class Options(NamedTuple):
    smoothing: float = 0.0
    softcap: float = 0.0  # zero for none

    @property
    def cap(self) -> float | None:
        return self.softcap or None

    def labels(self, column: Tensor, classes: Tensor) -> Labels:
        """`classes` is a wide scalar: their number, over all ranks."""
        return Labels(column, self.smoothing, self.smoothing / classes if self.smoothing else None)


class Inputs(NamedTuple):
    logits: Tensor
    target: Tensor
    counted: Tensor


class Settings(NamedTuple):
    group: str
    options: Options


class Saved(NamedTuple):
    normaliser: Tensor  # as `loss.gradient` takes it
    column: Tensor  # the target, counted from this rank's first class
    classes: Tensor


def _from_all(link: Link, mine: Tensor) -> Tensor:
    if link.ranks == 1:
        return mine[None]
    return link.run("all_gather", mine.new_empty((link.ranks, *mine.shape)), mine[None])


def combine(link: Link, statistics: Tensor, normaliser: Tensor | None) -> Tensor:
    """Each token's loss, from every rank's `loss.statistics`. It fills `normaliser`, if backward will need one.

    The maximum and the log stay apart, since their sum would round a small loss away beside large logits.
    """
    maxima, masses, scores = _from_all(link, statistics).unbind(2)
    maximum = maxima.amax(0)
    log_mass = (masses * (maxima - maximum).exp_()).sum(0).log_()
    if normaliser is not None:
        torch.stack([maximum, log_mass], 1, out=normaliser)
    return maximum - scores.sum(0) + log_mass


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Saved | None]:
    logits, target, _ = inputs
    losses = logits.new_empty(target.shape, dtype=loss.wide(logits))
    if not save:
        return [losses], None
    return [losses], Saved(losses.new_empty((*target.shape, 2)), target.new_empty(target.shape), losses.new_empty(()))


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Saved | None) -> None:
    (logits, target, counted), (losses,), options = inputs, results, settings.options
    link, (tokens, width) = link_named(settings.group), logits.shape
    facts = {"the number of tokens": tokens, "the options": options}
    link.compare("cross entropy", facts, {"the target": target, "its mask": counted})
    widths = _from_all(link, target.new_full((), width))  # the shards may be uneven, and the host need not know how
    size = widths.sum()
    check_ids(target, ~counted | ((target >= 0) & (target < size)), "target", size)
    column, classes = target - widths[: link.rank].sum(), size.to(losses.dtype)
    statistics = losses.new_empty((tokens, 3))
    loss.statistics(logits, options.labels(column, classes), options.cap, statistics)
    losses.copy_(torch.where(counted, combine(link, statistics, saved.normaliser if saved else None), 0))
    if saved is not None:
        saved.column.copy_(column)
        saved.classes.copy_(classes)


def backward(inputs: Inputs, settings: Settings, saved: Saved, grads: Results, d: Inputs) -> None:
    labels, d_loss = settings.options.labels(saved.column, saved.classes), torch.where(inputs.counted, grads[0], 0)
    loss.gradient(inputs.logits, labels, settings.options.cap, saved.normaliser, d_loss, d.logits)


OP = Op("cross_entropy", allocate, forward, backward)


def cross_entropy(logits: Tensor, target: Tensor, counted: Tensor, group: str, options: Options) -> Tensor:
    return OP.apply(Inputs(logits, target, counted), Settings(group, options))[0]
