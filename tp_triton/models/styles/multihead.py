"""The style of PyTorch's own `nn.MultiheadAttention`."""

from functools import partial

from torch import nn

from tp_triton.models.plan import Attention, join
from tp_triton.models.runtime import seeds
from tp_triton.models.runtime.attention import HeadShare
from tp_triton.models.runtime.layers import OutProjection
from tp_triton.models.runtime.multihead import ShardedMultihead
from tp_triton.models.styles import linear
from tp_triton.models.surgery import Surgery
from tp_triton.sharding import Split, span


def shard(surgery: Surgery, name: str) -> None:
    module = surgery.get(name)
    if type(module) is not nn.MultiheadAttention:
        raise ValueError(
            f"{name or 'the model'} is a {type(module).__name__}, not an nn.MultiheadAttention: name its parts, as "
            "{'style': 'attention', 'qkv': ..., 'out': ..., 'head_dim': ...}"
        )
    if module.in_proj_weight is None or module.bias_k is not None or module.add_zero_attn:
        raise ValueError(f"{name} has kdim, vdim, add_bias_kv or add_zero_attn, which cannot be sharded")
    count, size, hidden = module.num_heads, module.head_dim, module.embed_dim
    splits = {"in_proj_weight": Split((3, count, size, hidden), 1, (3 * hidden, hidden))}
    if module.in_proj_bias is not None:
        splits["in_proj_bias"] = Split((3, count, size), 1, (3 * hidden,))
    linear.require(join(name, "out_proj"), module.out_proj, nn.modules.linear.NonDynamicallyQuantizableLinear)
    linear.replace(surgery, join(name, "out_proj"), partial(OutProjection, count, size), row=True)
    own = span(count, surgery.ranks, surgery.rank)
    share = HeadShare(surgery.group, count, own.start, len(own), 1, 0, Attention((), "out_proj"), False, (), 0)
    seeded = seeds.uncompiled(seeds.with_own_seed)
    surgery.split_in_place(name, splits, ShardedMultihead, tp_share=share, tp_with_own_seed=seeded)
