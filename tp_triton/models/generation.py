"""Keeping the ranks of one `generate()` together, when code of the program's or a clock takes part in its decisions.

transformers' own criteria and processors go by tokens and scores that all ranks have alike, and then nothing is sent.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tp_triton.comm.groups import link_named, report_failure
from tp_triton.models.attention import ShardedAttention
from tp_triton.models.roles import Role, overrides, role_of
from tp_triton.nn.linear import ColumnParallelLinear
from tp_triton.ops import generators
from tp_triton.ops.inputs import compare_now, one_thread, tensors_among

_OUTSIDE = ("MaxTimeCriteria", "PrefixConstrainedLogitsProcessor")  # they ask the clock, and the program's function


@dataclass(eq=False)
class Generates(Role):
    group: str

    @overrides("generate")
    def generate(self, model: Any, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        head = model.get_output_embeddings()
        head = getattr(head, "base_layer", head)
        if isinstance(head, ColumnParallelLinear) and not head.gather_output:
            raise ValueError(
                "generate() needs the full logits, but the output layer returns only this rank's classes: "
                'give it the style "head" in the plan, not "column"'
            )
        if kwargs.get("cache_implementation") == "paged":  # continuous batching, which has a thread of its own
            return dense(*args, **kwargs)
        with one_thread(self.group):
            # It may be over before a sample is read, and is long enough to afford a comparison of its own.
            compare_now(self.group, "generate()", tensors_among(args, kwargs))
            borrowed = generators.borrow(self.group)
            try:
                return dense(*args, **kwargs)
            except BaseException as error:
                # As from a streamer that only this rank has. The others would wait for ever.
                report_failure(self.group, error)
                raise
            finally:
                if borrowed:
                    generators.give_back(self.group)

    @overrides("_get_stopping_criteria")
    def stopping_criteria(self, model: Any, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _stopping_together(dense(*args, **kwargs), self.group)

    @overrides("_get_logits_processor")
    def logits_processor(self, model: Any, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return _choosing_together(dense(*args, **kwargs), self.group)

    @overrides("_get_static_cache_init_shape")
    def cache_shape(self, model: Any, dense: Callable[[], Any]) -> Any:
        """A cache that is made ahead of a compiled prefill has this rank's heads. With None, the first keys make it."""
        if (shape := dense()) is None:
            return None
        heads = [role.cached for module in model.modules() if (role := role_of(module, ShardedAttention))]
        layers = model.config.get_text_config(decoder=True).num_hidden_layers
        return (heads, shape[1]) if len(heads) == layers and all(heads) else None


def _may_differ(group: str, what: str, steps: list[Any], setting: Any = None) -> bool:
    """The same answer on every rank, though only one may have been given such a step."""
    link = link_named(group)
    if link.health is None:
        return False
    kinds = [type(step) for step in steps]
    foreign = any(not kind.__module__.startswith("transformers.") or kind.__name__ in _OUTSIDE for kind in kinds)
    everyone = link.exchange(f"the {what} of generate()", [foreign, setting, [kind.__name__ for kind in kinds]])
    return foreign or any(theirs != everyone[0] for theirs in everyone)


def _stopping_together(criteria: Any, group: str) -> Any:
    """A row ends on every rank once any rank's criteria end it."""
    if not _may_differ(group, "stopping criteria", criteria, str(criteria.max_length)):
        return criteria
    kind: Any = type(criteria)
    return _asks_all_ranks(kind, group)(criteria)


@cache
def _asks_all_ranks(kind: Any, group: str) -> Any:
    """A subclass, since generation also looks at the criteria one by one."""

    def call(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        done = kind.__call__(self, *args, **kwargs).to(torch.float32, memory_format=torch.contiguous_format)
        return link_named(group).run("all_reduce", done) > 0

    return type(kind.__name__, (kind,), {"__call__": call})


class _FirstRanksScores(NamedTuple):
    group: str

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        generators.put_in_step(self.group)  # a processor may have drawn on some ranks only, and sampling comes next
        return link_named(self.group).run("broadcast", scores.clone(memory_format=torch.contiguous_format))


def _choosing_together(processors: Any, group: str) -> Any:
    """Every rank chooses the next token from the first rank's scores."""
    if not _may_differ(group, "logits processors", processors):
        return processors
    return type(processors)([*processors, _FirstRanksScores(group)])
