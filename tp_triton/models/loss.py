"""A causal language model's loss, computed together with its head, so that the full logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from tp_triton.models import compat
from tp_triton.models.plan import join
from tp_triton.models.roles import Role, forward_with, overrides
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import arguments_of
from tp_triton.nn.fusion import Part, fuses_unless, obstacle, patch_of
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


def fuse(surgery: Surgery, name: str, logits: Logits) -> None:
    model = surgery.get(name)
    if not compat.has_causal_loss(model):
        raise ValueError(f"fused_loss=True stands for transformers' ForCausalLMLoss, not for {model.loss_function}")
    key = next(key for key, child in model.named_children() if child is model.get_output_embeddings())
    head = join(name, key)
    if compat.path_inside(surgery.get(head)).endswith("base_layer"):
        raise ValueError(f"fused_loss=True needs a plain head, but {head} has an adapter")
    for path, ours in surgery.layers.items():
        if f"{path}.".startswith(f"{head}."):  # with its copies in peft's `modules_to_save`
            ours.__class__, vars(ours)["chunks"] = LossHead, None  # its chunks bound the logits' memory
    surgery.add(name, FusedLoss(surgery.group, key, list(arguments_of(model)).index("labels"), logits))


@dataclass(eq=False)
class FusedLoss(Role):
    """Runs the model's own forward with stand-ins: the head keeps its input, and the loss function does the work."""

    group: str
    head: str
    labels: int  # their place among the arguments
    logits: Logits

    @overrides("forward")
    def forward(self, model: Any, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not model.training or (args[self.labels] if self.labels < len(args) else kwargs.get("labels")) is None:
            return dense(*args, **kwargs)
        asked, kwargs = kwargs.get("return_dict"), kwargs | {"return_dict": True}
        hidden: list[Tensor] = []

        def head(x: Tensor) -> Tensor:
            hidden.append(x)
            return x.new_empty(0)

        def loss(logits: Tensor, labels: Tensor, vocab_size: int = 0, **options: Any) -> Tensor:
            return self._loss(model, hidden[0], labels, **options)

        if fuses_unless("head and loss", self._obstacle(model), model, self.group):
            dense = forward_with(model, {self.head: head, "loss_function": loss})
        out = dense(*args, **kwargs)
        out = type(out)(**{name: value for name, value in out.items() if name != "logits"})
        return out if (model.config.return_dict if asked is None else asked) else out.to_tuple()

    def _obstacle(self, model: Any) -> str | None:
        head = getattr(model, self.head)
        if compat.path_inside(head) == "original_module":  # peft passes the keywords on to the copy that is active
            heads = [head.original_module, *head.modules_to_save.values()]
            return obstacle([Part(self.head, head)], None) or next(
                filter(None, map(partial(self._unfit, model), heads)), None
            )
        return self._unfit(model, head)

    def _unfit(self, model: Any, head: Any) -> str | None:
        if not isinstance(head, LossHead):
            return f"{self.head} has been replaced or wrapped by a {type(head).__name__}"
        if not compat.has_causal_loss(model):
            return "the model has been given another loss_function or loss_type"
        if (self.logits.multiplier or self.logits.divisor) and head.bias is not None:
            return f"{self.head} has a bias, which is scaled too"
        part = Part(self.head, head, ignored=("gather_output",), called=(compat.FSDP,))
        return patch_of(model) or obstacle([part], head)

    def _loss(
        self,
        model: Any,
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
        multiplier, divisor, softcap = self.logits.values(model.config)
        hidden = hidden if multiplier is None else hidden * multiplier
        loss = getattr(model, self.head)(
            hidden if divisor is None else hidden / divisor,
            target=target.to(hidden.device),
            ignore_index=ignore_index,
            reduction="mean" if num_items_in_batch is None else "sum",
            softcap=softcap,
        )
        count = num_items_in_batch.to(loss.device) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        return loss if count is None else loss / count
