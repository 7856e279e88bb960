"""Tensor-parallel transformer layers for PyTorch. The names below are the whole public interface."""

# Before torch, which swallows a Ctrl-C that comes while it imports NumPy.
import numpy as _numpy  # noqa: F401

from tp_triton import integrations as _integrations  # noqa: F401
from tp_triton.models.from_pretrained import from_pretrained
from tp_triton.models.io.load import load_pretrained
from tp_triton.models.io.save import save_pretrained
from tp_triton.models.parallelize import parallelize
from tp_triton.models.report import sharding_report
from tp_triton.models.verify import verify
from tp_triton.nn.attention import ParallelAttention
from tp_triton.nn.block import ParallelBlock
from tp_triton.nn.dropout import Dropout
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.nn.loss import linear_cross_entropy, vocab_parallel_cross_entropy
from tp_triton.nn.mlp import ParallelGatedMLP, ParallelMLP
from tp_triton.nn.norm import LayerNorm, RMSNorm
from tp_triton.nn.sequence import gather_sequence, split_sequence
from tp_triton.nn.state import full_state_dict
from tp_triton.nn.vocabulary import VocabParallelEmbedding
from tp_triton.ops.column import linear
from tp_triton.trace import explain

__version__ = "0.2.0"
__all__ = [
    "ColumnParallelLinear",
    "Dropout",
    "LayerNorm",
    "ParallelAttention",
    "ParallelBlock",
    "ParallelGatedMLP",
    "ParallelMLP",
    "RMSNorm",
    "RowParallelLinear",
    "VocabParallelEmbedding",
    "explain",
    "from_pretrained",
    "full_state_dict",
    "gather_sequence",
    "linear",
    "linear_cross_entropy",
    "load_pretrained",
    "parallelize",
    "save_pretrained",
    "sharding_report",
    "split_sequence",
    "verify",
    "vocab_parallel_cross_entropy",
]
