"""Sequence parallelism for a Hugging Face model: its layers hand each other a slice of the tokens.

The batch's tokens are laid end to end and padded with zeros to a multiple of the ranks, so any shape splits evenly. A
slice is `[tokens, hidden]`, and whole hidden states are `[batch, length, hidden]`.
"""

from math import prod
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton import private
from tp_triton.models.runtime.mixins import find
from tp_triton.nn.fusion import fuses_unless

# Libraries whose hooks on a layer, or on its attention, mind neither slices nor the block op.
RECORDING, FSDP = "transformers.utils.output_capturing", "torch.distributed.fsdp"


class Batch(NamedTuple):
    rows: int
    length: int

    def flattened(self, x: Tensor, ranks: int) -> Tensor:
        x, extra = x.flatten(0, 1), -(self.rows * self.length) % ranks
        return F.pad(x, (0, 0, 0, extra)) if extra else x

    def restored(self, x: Tensor) -> Tensor:
        count = self.rows * self.length
        return (x if x.shape[0] == count else x[:count]).unflatten(0, (self.rows, self.length))


class SequenceParallel(nn.Module):
    """On the model that calls the layers. The keyword `tp_batch` tells them to return slices, and what those are of.

    Without it, each layer takes its slice as it starts, and gathers as it ends.
    """

    config: Any
    tp_layers = ""  # none in a new instance of the class, which is dense
    tp_unusual: tuple[str, ...] = ()  # arguments that the loop over the layers may add to the hidden states

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        ids, embedded = args[0] if args else kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        shape = (
            [*ids.shape] if isinstance(ids, Tensor) else [*embedded.shape[:-1]] if isinstance(embedded, Tensor) else []
        )
        long = self.tp_layers and len(shape) > 1 and shape[-1] > 1
        if long and fuses_unless("slices between layers", self.tp_needs_whole(kwargs)):
            kwargs = kwargs | {"tp_batch": Batch(prod(shape[:-1]), shape[-1])}
        return super().forward(*args, **kwargs)

    def tp_needs_whole(self, kwargs: dict[str, Any]) -> str | None:
        """Why the hidden states must be whole between the layers, if they must."""
        if kwargs.get("output_hidden_states", self.config.output_hidden_states):
            return "the hidden states are asked for"
        for name in self.tp_unusual:
            if kwargs.get(name) is not None:
                return f"{name} is given"
        layers = list(find(self, self.tp_layers))
        for place, outer in enumerate(layers):
            # PyTorch's wrappers for checkpointing and compiling pass arguments on, and show their child's methods.
            wraps = type(outer).__module__.startswith(("torch._dynamo.", "torch.distributed.algorithms."))
            if not hasattr(outer, "tp_watched") or not (wraps or "tp_last" in vars(outer)):
                return f"layer {place} has been replaced or wrapped by a {type(outer).__name__}"
            if outer.tp_watched() or (wraps and private.has_hooks(outer, (FSDP,))):
                return f"layer {place} has a hook or a patched forward"
            if outer.tp_last != (place == len(layers) - 1) or place >= self.config.num_hidden_layers:
                return "layers have been added, removed or reordered"
        return None
