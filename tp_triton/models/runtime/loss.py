"""A causal language model's loss, computed together with its head, so that the logits are never whole."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from tp_triton.models.runtime.mixins import View
from tp_triton.models.runtime.sequence import FSDP
from tp_triton.nn.fusion import Part, fuses_unless, obstacle
from tp_triton.nn.linear import ColumnParallelLinear
from tp_triton.nn.loss import inside_head


class Logits(NamedTuple):
    """What a model does to its head's output, in this order, by the names of the numbers in its text config."""

    multiplier: str | None = None
    divisor: str | None = None
    softcap: str | None = None

    def values(self, config: Any) -> list[Any]:
        return [getattr(config.get_text_config(), name) if name else None for name in self]


class LossHead(ColumnParallelLinear):
    """The loss is computed inside the head's call, where FSDP2 has gathered its weight."""

    def forward(self, input: Tensor, **loss: Any) -> Tensor:
        return inside_head(self, input, **loss) if loss else super().forward(input)


class FusedLoss(nn.Module):
    """Runs the model's own forward with stand-ins: the head keeps its input, and the loss function does the work."""

    config: Any
    tp_model_class: Any  # the dense model's
    tp_head = ""  # none in a new instance of the class, which is dense
    tp_labels: int  # their place among the arguments
    tp_logits: Logits

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        fuses = self.tp_head and self.training
        if not fuses or (args[self.tp_labels] if self.tp_labels < len(args) else kwargs.get("labels")) is None:
            return super().forward(*args, **kwargs)
        asked, kwargs = kwargs.get("return_dict"), kwargs | {"return_dict": True}
        hidden: list[Tensor] = []

        def head(x: Tensor) -> Tensor:
            hidden.append(x)
            return x.new_empty(0)

        def loss(logits: Tensor, labels: Tensor, vocab_size: int = 0, **options: Any) -> Tensor:
            return self.tp_loss(hidden[0], labels, **options)

        if fuses_unless("head and loss", self.tp_loss_obstacle()):
            view = View(self, {self.tp_head: head, "loss_function": loss})
            out = self.tp_model_class.forward(view, *args, **kwargs)
        else:
            out = super().forward(*args, **kwargs)
        out = type(out)(**{name: value for name, value in out.items() if name != "logits"})
        return out if (self.config.return_dict if asked is None else asked) else out.to_tuple()

    def tp_loss_obstacle(self) -> str | None:
        head = getattr(self, self.tp_head)
        if not isinstance(head, LossHead):
            return f"{self.tp_head} has been replaced or wrapped by a {type(head).__name__}"
        if "_loss_function" in self.__dict__:
            return "the model has been given a loss_function"
        if (self.tp_logits.multiplier or self.tp_logits.divisor) and head.bias is not None:
            return f"{self.tp_head} has a bias, which is scaled too"
        return obstacle([Part(self.tp_head, head, ignored=("gather_output",), called=(FSDP,))], head)

    def tp_loss(
        self,
        hidden: Tensor,
        labels: Tensor,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """The keywords are those of transformers' `ForCausalLMLoss`."""
        target = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
        if target.numel() == hidden.numel() // hidden.shape[-1]:  # otherwise the loss says what does not fit
            target = target.reshape(hidden.shape[:-1])
        multiplier, divisor, softcap = self.tp_logits.values(self.config)
        hidden = hidden if multiplier is None else hidden * multiplier
        loss = getattr(self, self.tp_head)(
            hidden if divisor is None else hidden / divisor,
            target=target.to(hidden.device),
            ignore_index=ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            softcap=softcap,
        )
        count = num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        return loss if count is None else loss / count
