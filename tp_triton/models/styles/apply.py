"""From a style to the function that carries it out."""

from tp_triton.models.plan import MLP, Attention, Mixture, Style
from tp_triton.models.styles import attention, experts, linear, mlp, multihead
from tp_triton.models.surgery import Surgery


def apply_style(surgery: Surgery, name: str, style: Style) -> None:
    surgery.get(name)
    if isinstance(style, Attention):
        attention.shard(surgery, name, style)
    elif isinstance(style, MLP):
        mlp.shard(surgery, name, style)
    elif isinstance(style, Mixture):
        experts.sum_once(surgery, name, style)
    elif style in ("column", "head"):
        linear.column(surgery, name, gather_output=style == "head")
    elif style == "alias":
        surgery.aliases.add(name)
    else:
        _WORDS[style](surgery, name)


_WORDS = {
    "attention": multihead.shard,
    "embedding": linear.embedding,
    "experts": experts.shard,
    "mlp": mlp.shard_stock,
    "row": linear.row,
    "shard_dropout": linear.shard_dropout,
}
