"""The attention core on one rank's heads, `[batch, heads, sequence, head_dim]`. PyTorch's kernels do the work."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tp_triton import private
from tp_triton.ops.dropout import draw_seed, seeded
from tp_triton.ops.library import Nothing, Op, Results


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool, rank: int | None) -> Tensor:
    """With a `rank`, dropout differs from the other ranks'."""
    seed = draw_seed("cpu", rank) if p and rank is not None else None  # by every rank, so that they stay in step
    if not q.numel():
        # A rank with no heads stays in the graph, to join the collectives of backward.
        return q + sum(tensor.sum() * 0 for tensor in (k, v, mask) if tensor is not None and tensor.requires_grad)
    if mask is not None and causal:
        past = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).tril()
        mask, causal = mask & past if mask.dtype == torch.bool else mask.masked_fill(~past, -torch.inf), False
    if seed is None:
        return _sdpa(q, k, v, mask, p, causal)
    if torch.compiler.is_compiling():
        return OP.apply(Inputs(q, k, v, mask, seed), Settings("", p, causal, mask is not None and mask.requires_grad))[
            0
        ]
    with seeded(q.device, seed):
        return _sdpa(q, k, v, mask, p, causal)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool) -> Tensor:
    return (_sdpa_on_cuda if q.is_cuda else _pytorch_sdpa)(q, k, v, mask, p, causal)


def _pytorch_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool) -> Tensor:
    if k.shape[1] == q.shape[1]:  # a branch, since compiled sizes may be symbolic and `enable_gqa` may not
        return F.scaled_dot_product_attention(q, k, v, mask, p, causal)
    return F.scaled_dot_product_attention(q, k, v, mask, p, causal, enable_gqa=True)


def _sdpa_on_cuda(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, causal: bool) -> Tensor:
    """The CPU's result, from operands that a fused kernel accepts and that give NaN in none of them."""
    # Only the flash kernel takes grouped heads on every card and version. The math kernel would store the scores.
    # These are its conditions, since torch 2.11 cannot compile a call to `can_use_flash_attention`.
    flash = mask is None and q.dtype.itemsize == 2 and q.shape[-1] <= 192
    flash = flash and (torch.compiler.is_compiling() or torch.backends.cuda.flash_sdp_enabled())
    if k.shape[1] != q.shape[1] and not flash:
        k, v = [x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v)]
    if mask is None:
        return _pytorch_sdpa(q, k, v, None, p, causal)
    q, mask, empty = _open_masked_rows(q, mask.expand(-1, -1, -1, k.shape[2]))
    # cuDNN's backward takes the missing half of a tile of 128 keys for scores of 0, which overflow if the real ones
    # are all far below that. Masked keys fill the tile.
    if torch.is_grad_enabled() and k.shape[2] % 128 == 64:
        k, v = [F.pad(x, (0, 0, 0, 64)) for x in (k, v)]
        mask = F.pad(mask, (0, 64), value=False if mask.dtype == torch.bool else -torch.inf)
    # Fused kernels need a stride of 1 along the keys. PyTorch aligns the rows itself.
    return _pytorch_sdpa(q, k, v, mask.contiguous(), p, causal).masked_fill(empty, 0)


def _open_masked_rows(q: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gives each query a key to attend to. Also returns which had none, `[..., queries, 1]`: their output is zero."""
    if mask.dtype == torch.bool:
        empty = ~mask.any(-1, keepdim=True)
        return q, mask | empty, empty
    # A row of large negative numbers is raised, which softmax ignores. Below -64 the subtraction is exact for every key
    # that has any weight. Added to a number such as `finfo.min` the scores round away, as they do for a query of zeros.
    peak = mask.detach().amax(-1, keepdim=True)
    raised, empty = mask - peak.masked_fill(peak > -64, 0), peak.isneginf()
    return q.masked_fill(peak.float() < -1e8, 0), raised.masked_fill(empty, 0), empty


# A compiled graph cannot reseed a generator, so there the seeded core is an op, and its backward runs it again.


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    seed: Tensor


class Settings(NamedTuple):
    group: str  # empty, since nothing is sent
    p: float
    causal: bool
    trains_mask: bool


def _replay(inputs: Inputs, settings: Settings) -> tuple[Tensor, list[Tensor]]:
    """Records gradients both times, since PyTorch chooses its kernel, and so the mask, by what needs them."""
    with private.recording_gradients(), torch.enable_grad(), seeded(inputs.q.device, inputs.seed):
        q, k, v = leaves = [x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v)]
        mask = None if inputs.mask is None else inputs.mask.detach().requires_grad_(settings.trains_mask)
        if mask is not None and settings.trains_mask:
            leaves.append(mask)
        return _sdpa(q, k, v, mask, settings.p, settings.causal), leaves


def allocate(inputs: Inputs, settings: Settings, save: bool) -> tuple[Results, Nothing | None]:
    return [inputs.q.new_empty(inputs.q.shape)], Nothing() if save else None


def forward(inputs: Inputs, settings: Settings, results: Results, saved: Nothing | None) -> None:
    results[0].copy_(_replay(inputs, settings)[0].detach())


def backward(inputs: Inputs, settings: Settings, saved: Nothing, grads: Results, d: Inputs) -> None:
    out, leaves = _replay(inputs, settings)
    with private.recording_gradients():
        found = torch.autograd.grad(out, leaves, grads[0])
    for wanted, grad in zip(d, found):
        if wanted is not None:
            wanted.copy_(grad)


OP = Op("seeded_attention", allocate, forward, backward)
