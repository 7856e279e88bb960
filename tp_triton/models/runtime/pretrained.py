"""What `parallelize` adds to a Hugging Face model as a whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from tp_triton.comm.groups import link_named
from tp_triton.models.runtime.attention import ShardedAttention
from tp_triton.nn.callers import callers
from tp_triton.nn.linear import ColumnParallelLinear
from tp_triton.ops.dropout import default_generator


class SavedTogether(nn.Module):
    """The model's own `save_pretrained` would write shards, or wait for ranks that never call it."""

    tp_group: str | None = None  # None on a dense model, made by `type(model).from_pretrained`
    tp_parameters: int  # how many it had, to tell a whole model from a pipeline's stage

    def save_pretrained(self, *args: Any, **kwargs: Any) -> Any:
        self.tp_refuse("save_pretrained", "call tp_triton.save_pretrained(model, folder) on every rank")
        return super().save_pretrained(*args, **kwargs)  # type: ignore[misc]

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """Refused before it makes a repository that it could not fill."""
        self.tp_refuse("push_to_hub", "call tp_triton.save_pretrained(model, folder), and upload that folder")
        return super().push_to_hub(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Copies come this way too. A `__deepcopy__` would also answer for wrappers that pass attributes on."""
        if next(callers()).f_globals.get("__name__") != "copy":
            self.tp_refuse("pickling, as in torch.save(model),", "call tp_triton.save_pretrained(model, folder)")
        return super().__reduce_ex__(protocol)

    def tp_refuse(self, what: str, remedy: str) -> None:
        if self.tp_group is not None:
            raise NotImplementedError(f"{what} does not work on a sharded model: {remedy}")


class ShardedPretrained(SavedTogether):
    """Keeps transformers' methods in step across the ranks."""

    config: Any

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        dense: Any = super()
        if not self.tp_group:
            return dense.generate(*args, **kwargs)
        configs = [*args[1:2], kwargs.get("generation_config"), self.generation_config]
        if kwargs.get("max_time") or any(getattr(config, "max_time", None) for config in configs):
            self.tp_refuse("max_time", "the ranks would stop at different steps. Use max_new_tokens.")
        head = dense.get_output_embeddings()
        head = getattr(head, "base_layer", head)
        if isinstance(head, ColumnParallelLinear) and not head.gather_output:
            raise ValueError(
                "generate() needs the whole logits, but the output layer returns only this rank's classes: "
                'give it the style "head" in the plan, not "column"'
            )
        with _first_ranks_generator(self.tp_group, next(self.parameters()).device):
            return dense.generate(*args, **kwargs)

    def _get_static_cache_init_shape(self) -> Any:
        """A cache that is made ahead of a compiled prefill has this rank's heads. With None, the first keys make it."""
        dense: Any = super()
        shape = dense._get_static_cache_init_shape()
        heads = [module.tp_share.cached for module in self.modules() if isinstance(module, ShardedAttention)]
        if shape is None or not self.tp_group:
            return shape
        layers = self.config.get_text_config(decoder=True).num_hidden_layers
        return (heads, shape[1]) if len(heads) == layers and all(heads) else None

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> Any:
        self.tp_refuse("continuous batching", "call generate() with a dynamic or a static cache")
        return super().init_continuous_batching(*args, **kwargs)  # type: ignore[misc]

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        self.tp_refuse("resize_token_embeddings", "call it before parallelize")
        return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]


@contextmanager
def _first_ranks_generator(group: str, device: torch.device) -> Iterator[None]:
    """Inside, every rank draws what the first one does. A rank that was seeded apart gets its own state back."""
    generator = default_generator(device)
    own = generator.get_state()
    shared = link_named(group).run("broadcast", own.to(device, copy=True)).cpu()
    generator.set_state(shared)
    try:
        yield
    finally:
        if not torch.equal(own, shared):
            generator.set_state(own)
