"""A GEMM by cuBLAS, and its whole epilogue in one more pass over memory, or in none where cuBLAS can do it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tp_triton import trace
from tp_triton.compute import checked
from tp_triton.compute.operands import Gemm
from tp_triton.kernels.pitch import new_matrix

Terms = Sequence[tuple[Tensor, Tensor]]
_PIECE = 2**25  # elements of fp32 products that are held at a time


def matmul(gemm: Gemm, sms: int) -> None:
    """The epilogue's pass keeps to `sms` SMs. cuBLAS cannot be told to."""
    a, out, e, b_up = gemm.a, gemm.out, gemm.epilogue.without_lora, gemm.b_up
    for other in gemm.other_outputs():
        _add_up(other.terms, other.epilogue.bias, other.out)
    if any(t is not None and t.dtype != a.dtype for t in (out, e.residual)):
        return _through_fp32(gemm, sms)
    if b_up is None and e.activation is None and e.pre is None and (e.bias is None or e.residual is None):
        return _add_up(gemm.terms, e.residual if e.bias is None else e.bias, out)
    # A product goes where the epilogue would have stored it, or else into `out`, unless that may be the residual.
    second = None
    if not e.backward and e.pre is not None and (b_up is None or e.up is not None):
        first, second, e = e.pre, e.up, e._replace(pre=None, up=None)
    elif b_up is None and e.residual is None:
        first = out
    else:
        first, second = new_matrix(a, *out.shape), None if b_up is None else new_matrix(a, *out.shape)
    _add_up(gemm.terms, e.bias, first)
    if b_up is not None and second is not None:
        _add_up(gemm.up_terms, e.up_bias, second)
    up = None if second is None else second[None]
    return checked.finish(first[None], up, out, e._replace(bias=None, up_bias=None), a.dtype, sms)


def _through_fp32(gemm: Gemm, sms: int) -> None:
    """A product that ends in another dtype is rounded only once, to that."""
    a, b, out, e, *_ = gemm
    products = len(gemm.terms) + len(gemm.up_terms)
    if out.dtype == torch.float32 and products == 1 and e.name == "none" and e.bias is None:
        return _widely(a, b, out)
    # In pieces, or a vocabulary head's fp32 gradient would be held twice. Column sums need all the rows at once.
    step = len(out) if e.bias_grads is not None else 128 * max(1, _PIECE // (128 * products * out.shape[1]))
    for start in range(0, len(out), step):
        piece = gemm.rows(slice(start, start + step))
        checked.finish(*wide_products(piece), piece.out, piece.epilogue.without_lora, a.dtype, sms)
    return None


def wide_products(gemm: Gemm) -> tuple[Tensor, Tensor | None]:
    """In fp32, as `launch_finish` takes them: one for each term of the sum, and the gated GEMM's second product."""

    def products(terms: Terms) -> Tensor:
        out = gemm.a.new_empty((len(terms), *gemm.out.shape), dtype=torch.float32)
        for place, (a, b) in enumerate(terms):
            _widely(a, b, out[place])
        return out

    return products(gemm.terms), None if gemm.b_up is None else products(gemm.up_terms)


def _add_up(terms: Terms, start: Tensor | None, out: Tensor) -> None:
    """`out = start + Σ a @ b`. With `out=`, autocast leaves them alone."""
    if not trace.this_thread.rehearsing:
        for a, b in terms:
            start = torch.mm(a, b, out=out) if start is None else torch.addmm(start, a, b, out=out)


def _widely(a: Tensor, b: Tensor, out: Tensor) -> None:
    if trace.this_thread.rehearsing:
        return
    refused = a.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation  # by PyTorch
    if a.is_cpu or a.dtype == out.dtype or refused:
        torch.mm(a.float(), b.float(), out=out)
    else:
        torch.mm(a, b, out_dtype=torch.float32, out=out)
