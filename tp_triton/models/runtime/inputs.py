"""What makes a model raise when the ranks of its group are given different batches."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tp_triton.ops.inputs import compare_first_calls


class ComparesInputs(nn.Module):
    """Compares its inputs among the ranks on its first calls in training, and on those in evaluation."""

    tp_compares_in = ""  # the group. A new instance of the class, such as a slice of a Sequential, has none.
    tp_all_replicated = False  # true of transformers' models. Another's later float inputs may be a rank's own cache.
    tp_compared_calls: dict[str, int]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.tp_compares_in:
            inputs = _tensors(args, kwargs)
            if not self.tp_all_replicated:
                inputs = {name: x for i, (name, x) in enumerate(inputs.items()) if not (i and x.is_floating_point())}
            what = "a call of the model in training" if self.training else "a call of the model in evaluation"
            compare_first_calls(self.tp_compares_in, what, inputs, self.tp_compared_calls)
        return super().forward(*args, **kwargs)


def _tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
    """The arguments that are tensors, and the tensors of a batch that is passed as one dict."""
    found = {}
    for name, value in [*[(f"argument {place}", value) for place, value in enumerate(args)], *kwargs.items()]:
        if isinstance(value, Tensor):
            found[name] = value
        elif isinstance(value, Mapping):
            found.update({f"{key} in {name}": item for key, item in value.items() if isinstance(item, Tensor)})
    return found
