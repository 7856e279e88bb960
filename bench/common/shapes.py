"""The layers that every suite measures, and the tiny ones that stand in for them in a dry run."""

from typing import NamedTuple

from tp_triton.schedule.work import Work


class Shape(NamedTuple):
    name: str
    hidden: int
    intermediate: int
    ranks: int
    activation: str
    gated: bool = False  # Llama's layer: a gated MLP, RMSNorm, rotary positions and no biases
    heads: int = 0  # with any, it is also measured as a whole block
    kv_heads: int = 0  # where there are fewer
    experts: int = 0  # each is `intermediate` wide
    top_k: int = 0
    head_dim: int = 0  # where it is not the hidden size over the heads, as in Qwen3, which also normalises each head

    @property
    def width(self) -> int:
        """Of one rank's shard of the MLP."""
        return self.intermediate // self.ranks

    @property
    def norm(self) -> str:
        return "rms" if self.gated else "layer"

    def work(self, layer: str) -> Work:
        widths = (self.hidden // self.ranks, self.width) if layer == "block" else (self.width,)
        return Work(layer, self.hidden, widths, self.ranks, self.gated)


ROPE_THETA = 5e5
LORA_RANK, LORA_TRAINING, EXPERT_TRAINING = 16, "LoRA training step", "experts' training step"
HEADLINE = Shape("headline", 8192, 32768, 8, "gelu", heads=64)
LLAMA_70B = Shape("Llama 3 70B", 8192, 28672, 8, "silu", gated=True, heads=64, kv_heads=8)
LLAMA_8B = Shape("Llama 3 8B", 4096, 14336, 4, "silu", gated=True, heads=32, kv_heads=8)
MIXTRAL = Shape("Mixtral 8x7B", 4096, 14336, 8, "silu", True, 32, 8, experts=8, top_k=2)
QWEN3_30B = Shape("Qwen3-30B-A3B", 2048, 768, 4, "silu", True, 32, 4, experts=128, top_k=8, head_dim=128)


class LayerCall(NamedTuple):
    """What a row of an overlap suite times."""

    layer: str  # "mlp" or "block"
    shape: Shape
    tokens: int
    train: bool = False
    sequence_parallel: bool = False

    @property
    def name(self) -> str:
        how = (", sequence parallel" if self.sequence_parallel else "") + (", forward + backward" if self.train else "")
        return f"{self.shape.name} {self.layer}{how}"


class ModelCall(NamedTuple):
    """What a row of a model suite times."""

    shape: Shape
    step: str  # "prefill", "training step", "decode step", `LORA_TRAINING` or `EXPERT_TRAINING`
    tokens: int  # that the step computes. A decode step has that many sequences.

    @property
    def name(self) -> str:
        return f"{self.shape.name} {self.step}"


class Sizes(NamedTuple):
    shapes: tuple[Shape, ...]  # the first is also measured as a whole block, and with sequence parallelism
    heads: int  # of that block
    tokens: tuple[int, ...]  # also those at which overlap is measured in training
    decode_tokens: tuple[int, ...]
    overlap_tokens: tuple[int, ...]  # down to counts where overlap can lose
    model_layers: int  # the rest are for the whole models
    vocab: int
    sequence: int
    mixture: Shape

    def model_calls(self, real: bool = True) -> list[ModelCall]:
        """Of the Llamas, each on as many ranks as the first shape, and on `real` ranks of the mixture of experts."""
        llamas = [shape._replace(ranks=self.shapes[0].ranks) for shape in self.shapes if shape.gated]
        steps = {"prefill": self.tokens[0], "training step": self.tokens[0], "decode step": self.decode_tokens[0]}
        steps[LORA_TRAINING] = self.tokens[0]
        calls = [ModelCall(shape, step, tokens) for shape in llamas for step, tokens in steps.items()]
        return [*calls, ModelCall(self.mixture, EXPERT_TRAINING, self.tokens[0])] if real else calls

    def token_counts(self) -> list[int]:
        return list(dict.fromkeys((*self.tokens, *self.overlap_tokens, *self.decode_tokens)))

    def overlaps(self) -> list[tuple[str, Shape, int]]:
        """(layer, shape, tokens), for the shapes that are split as widely as the first."""
        first = self.shapes[0]
        layers = [("block", first), *(("mlp", shape) for shape in self.shapes if shape.ranks == first.ranks)]
        return [(layer, shape, tokens) for tokens in self.overlap_tokens for layer, shape in layers]

    def layer_calls(self) -> list[LayerCall]:
        forward = [LayerCall(*fields) for fields in self.overlaps()]
        whole = forward + [call._replace(train=True) for call in forward if call.tokens in self.tokens]
        even = [count for count in self.tokens if count % self.shapes[0].ranks == 0]
        sliced = [call for call in whole if call.shape == self.shapes[0] and call.tokens in even]
        return whole + [call._replace(sequence_parallel=True) for call in sliced]


FULL = Sizes(
    (
        HEADLINE,
        LLAMA_70B,
        Shape("GPT-3 175B", 12288, 49152, 8, "gelu_tanh"),
        Shape("GPT-3 6.7B", 4096, 16384, 4, "gelu_tanh"),
        LLAMA_8B,
        Shape("GPT-2 XL", 1600, 6400, 2, "gelu_tanh"),
        Shape("ViT-L", 1024, 4096, 2, "gelu"),
    ),
    heads=64,
    tokens=(8192, 2048, 5003),
    decode_tokens=(1, 16, 64),
    overlap_tokens=(8192, 2048, 5003, 512, 64, 1),
    model_layers=4,
    vocab=128256,
    sequence=2048,
    mixture=MIXTRAL,
)
TINY = Sizes(
    (Shape("tiny", 32, 128, 8, "gelu_tanh"), Shape("tiny gated", 32, 128, 8, "silu", True, 16, 8)),
    heads=8,
    tokens=(72,),
    decode_tokens=(1,),
    overlap_tokens=(72,),
    model_layers=1,
    vocab=64,
    sequence=36,
    # Every token picks both experts. Among so few tokens, one near tie that rounding flips would decide the check.
    mixture=Shape("tiny", 32, 128, 8, "silu", True, 16, 8, experts=2, top_k=2),
)
