"""One rank's shard with no link: ours, and the peers that it is timed beside."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import tp_triton as tp
from bench.common import layers
from bench.common.race import DTYPE, Contender, Rig, check
from bench.common.shapes import Shape


def _cublaslt(mlp: Any, x: Tensor) -> Tensor:
    hidden = torch._addmm_activation(mlp.fc1.bias, x, mlp.fc1.weight.T, use_gelu=True)
    return F.linear(hidden, mlp.fc2.weight, mlp.fc2.bias)


class Shard:
    """The checked contenders for one rank's shard of an "mlp" or a "block"."""

    def __init__(self, layer: str, shape: Shape, tokens: int, train: bool, rig: Rig, plain_name: str) -> None:
        ours = layers.our_layer(layer, shape, shape.heads, device=rig.device, dtype=DTYPE)
        self.plain = partial(layers.plain_shard, layer, shape, shape.heads, ours)
        x, dy = rig.randn(2, *([1] if layer == "block" else []), tokens, shape.hidden)
        self.step = partial(layers.step, x=x, dy=dy, train=train)
        self.exact = layers.step(self.plain(torch.float64), x.double(), dy.double(), train)()
        self.contenders: dict[str, Contender] = {plain_name: self.step(self.plain(DTYPE))}
        self.expected = self.contenders[plain_name]()
        with tp.explain() as trace:
            self.enter("ours", ours)
        self.choices = {"gemms": [f"{choice.config or choice.backend}: {choice.reason}" for choice in trace.gemms]}
        if (layer, shape.activation, shape.gated, train) == ("mlp", "gelu_tanh", False, False):
            self.enter("cublaslt", partial(_cublaslt, self.plain(DTYPE)))

    def enter(self, name: str, layer: Any) -> None:
        self.contenders[name] = self.step(layer)
        check(name, self.contenders[name](), self.expected, self.exact)
