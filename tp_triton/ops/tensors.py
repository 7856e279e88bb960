"""A layer's parameters on this rank, by name. Their gradients come in the same tuples, with None where unwanted."""

from typing import NamedTuple

from torch import Tensor


class Linear(NamedTuple):
    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None


class Adapter(NamedTuple):
    """LoRA's factors, in any dtype. One adapter of a gate and an up has the rows of both in its `b`."""

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]


class Adapters(NamedTuple):
    """Those of an op's linear layers, in the order of `Work.weights`."""

    seed: Tensor  # of their dropout: one int64 that all ranks have alike. It is empty if there is no dropout.
    first: Adapter | None = None
    second: Adapter | None = None
    third: Adapter | None = None
    fourth: Adapter | None = None

    @property
    def each(self) -> tuple[Adapter | None, ...]:
        return self.first, self.second, self.third, self.fourth


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None = None


class MLP(NamedTuple):
    first: Linear  # the activated one: the gate, if there is an `up`
    up: Linear | None
    out: Linear  # its bias is replicated

    @property
    def columns(self) -> tuple[Linear, ...]:
        return (self.first,) if self.up is None else (self.first, self.up)


class Experts(NamedTuple):
    """A stack of gated MLPs, as the model stores them."""

    first: Tensor  # gate and up: [experts, 2 * width, hidden], or each expert's transpose
    out: Tensor
    first_bias: Tensor | None = None
    out_bias: Tensor | None = None  # replicated


class Router(NamedTuple):
    """Replicated, in any dtype."""

    first: Tensor  # this and the next two are the parameters and buffers of the router's own code
    second: Tensor | None = None
    third: Tensor | None = None
    shared_gate: Tensor | None = None  # [1, hidden]: the sigmoid of its product scales the shared expert

    @property
    def own(self) -> tuple[Tensor | None, ...]:
        return self.first, self.second, self.third


class Block(NamedTuple):
    """All of a transformer block that follows the attention core."""

    o_proj: Linear
    norm: Norm
    mlp: MLP
    after_attention: Norm | None = None  # Gemma 2 also normalises each branch, before it is added
    after_mlp: Norm | None = None
