"""Models of the kinds that people bring, written in their usual idioms, each with its plan and an input."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.helpers import randn
from tests.support.ranks import DEVICE

WIDTH, HEADS = 24, 6


class CausalAttention(nn.Module):
    """As nanoGPT's does, it splits by an attribute, and takes the size of a head from its input's width."""

    def __init__(self, rate, flash):
        super().__init__()
        self.n_head, self.n_embd, self.dropout, self.flash = HEADS, WIDTH, rate, flash
        self.c_attn, self.c_proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.attn_dropout, self.resid_dropout = nn.Dropout(rate), nn.Dropout(rate)
        self.register_buffer("bias", torch.ones(1, 1, 16, 16).tril())

    def forward(self, x):
        rows, length, width = x.size()
        q, k, v = self.c_attn(x).split(self.n_embd, dim=2)
        q, k, v = (t.view(rows, length, self.n_head, width // self.n_head).transpose(1, 2) for t in (q, k, v))
        if self.flash:
            y = F.scaled_dot_product_attention(q, k, v, dropout_p=self.dropout if self.training else 0, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) * (1.0 / math.sqrt(k.size(-1)))
            scores = scores.masked_fill(self.bias[:, :, :length, :length] == 0, -math.inf)
            y = self.attn_dropout(F.softmax(scores, dim=-1)) @ v
        return self.resid_dropout(self.c_proj(y.transpose(1, 2).contiguous().view(rows, length, width)))


class FeedForward(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.gelu, self.dropout = nn.GELU(), nn.Dropout(rate)

    def forward(self, x):
        return self.dropout(self.c_proj(self.gelu(self.c_fc(x))))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(WIDTH)), None

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias)


class GPT(nn.Module):
    def __init__(self, rate=0.1, flash=True):
        super().__init__()
        layers = [
            dict(ln_1=Norm(), attn=CausalAttention(rate, flash), ln_2=Norm(), mlp=FeedForward(rate)) for _ in "ab"
        ]
        tables = dict(wte=nn.Embedding(131, WIDTH), wpe=nn.Embedding(16, WIDTH))
        self.transformer = nn.ModuleDict(tables | dict(h=nn.ModuleList(map(nn.ModuleDict, layers))))
        self.lm_head = nn.Linear(WIDTH, 131, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, ids, targets=None):
        x = self.transformer.wte(ids) + self.transformer.wpe(torch.arange(ids.size(1), device=ids.device))
        for layer in self.transformer.h:
            x = x + layer.attn(layer.ln_1(x))
            x = x + layer.mlp(layer.ln_2(x))
        if targets is None:
            return self.lm_head(x[:, [-1], :]), None
        return (logits := self.lm_head(x)), F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))


GPT_PLAN = {
    "transformer.wte": "embedding",
    "transformer.h.*.attn": dict(
        style="attention", qkv="c_attn", out="c_proj", counts={"n_head": "heads", "n_embd": "width"},
        dropout=("dropout", "attn_dropout"),
    ),
    "transformer.h.*.mlp": dict(style="mlp", first="c_fc", activation="gelu", out="c_proj", then="dropout"),
    "lm_head": "head",
}  # fmt: skip
TIMM_PLAN = {
    "attn": dict(
        style="attention", qkv="qkv", out="proj", head_dim="head_dim", dropout="attn_drop",
        counts={"num_heads": "heads", "attn_dim": "width"}, head_norms=("q_norm", "k_norm"),
    ),
    "mlp": dict(style="mlp", first="fc1", activation="act", out="fc2", dropout="drop1", then="drop2"),
}  # fmt: skip


def gpt(**options):
    ids = torch.randint(131, (2, 7)).to(DEVICE)
    return GPT(**options), GPT_PLAN, (ids, ids), {}


def timm_vit(**options):
    vit = pytest.importorskip("timm.models.vision_transformer")
    model = vit.VisionTransformer(8, 4, num_classes=5, embed_dim=WIDTH, depth=2, num_heads=HEADS, **options)
    return model, {f"blocks.*.{name}": style for name, style in TIMM_PLAN.items()}, (randn(2, 3, 8, 8),), {}


class DiffusionBlock(nn.Module):
    """A conditioning vector shifts, scales and gates both branches."""

    def __init__(self):
        super().__init__()
        vit = pytest.importorskip("timm.models.vision_transformer")
        self.attn = vit.Attention(WIDTH, HEADS, qkv_bias=True)
        self.mlp = vit.Mlp(WIDTH, 4 * WIDTH, act_layer=lambda: nn.GELU("tanh"))
        self.norm = nn.LayerNorm(WIDTH, elementwise_affine=False)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))

    def forward(self, x, condition):
        amounts = self.modulation(condition)[:, None].chunk(6, -1)
        for branch, (shift, scale, gate) in ((self.attn, amounts[:3]), (self.mlp, amounts[3:])):
            x = x + gate * branch(self.norm(x) * (1 + scale) + shift)
        return x


def diffusion_block():
    return DiffusionBlock(), TIMM_PLAN | {"modulation.1": "head"}, (randn(2, 5, WIDTH), randn(2, WIDTH)), {}


def _padding():
    return (torch.arange(5) >= torch.tensor([[5], [3]])).to(DEVICE)


def encoder_layer(**options):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 40, batch_first=True, **options)
    return layer, {"": "mlp", "self_attn": "attention"}, (randn(2, 5, WIDTH),), dict(src_key_padding_mask=_padding())


def whole_transformer():
    """With the tokens on the first axis, a causal mask, and cross-attention."""
    model = nn.Transformer(WIDTH, HEADS, 2, 2, 40, activation="gelu")
    plan = {"*.layers.*": "mlp", "*.layers.*.*_attn": "attention"}
    mask = model.generate_square_subsequent_mask(4, DEVICE)
    return (
        model,
        plan,
        (randn(5, 2, WIDTH), randn(4, 2, WIDTH)),
        dict(tgt_mask=mask, memory_key_padding_mask=_padding()),
    )


BROUGHT = {
    "nanoGPT": gpt,
    "nanoGPT without flash": lambda: gpt(flash=False),
    "timm": timm_vit,
    "timm with more parts": lambda: timm_vit(qk_norm=True, init_values=0.5, proj_drop_rate=0.1, attn_drop_rate=0.1),
    "diffusion": diffusion_block,
    "encoder layer": encoder_layer,
    "pre-norm encoder layer": lambda: encoder_layer(norm_first=True, activation=nn.Mish(), bias=False),
    "transformer": whole_transformer,
}  # fmt: skip


def brought(name):
    model, *rest = BROUGHT[name]()
    with torch.no_grad():
        for parameter in model.parameters():  # biases start as zeros and norms as ones, which would hide faults
            parameter += torch.randn_like(parameter) / 8
    return model.to(DEVICE), *rest
