"""The PTX instructions with which an NVSwitch sums 16 bytes of every rank's memory, or writes them to every rank's.

They take addresses in the multicast mapping of the ranks' buffers, and need compute capability 9.0.
"""

from typing import Any

import triton
import triton.language as tl

_LOAD = "{ .reg .pred p; setp.ne.b32 p, $5, 0; @p multimem.ld_reduce.relaxed.sys.global.add.TYPE {$0,$1,$2,$3}, [$4]; }"
_SUM_BF16 = tl.constexpr(_LOAD.replace("TYPE", "acc::f32.v4.bf16x2"))
_SUM_FP16 = tl.constexpr(_LOAD.replace("TYPE", "acc::f32.v4.f16x2"))
_SUM_FP32 = tl.constexpr(_LOAD.replace("TYPE", "v4.f32"))
_FENCE = tl.constexpr("{ .reg .pred p; setp.ne.b32 p, $1, 0; @p fence.proxy.alias; }")
_STORE = tl.constexpr(
    "{ .reg .pred p; setp.ne.b32 p, $6, 0; @p multimem.st.relaxed.sys.global.v4.f32 [$1], {$2,$3,$4,$5}; }"
)


@triton.jit
def load_sum(addresses: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr) -> Any:
    """`[vectors, 4]` words: the ranks' values at `addresses`, added in fp32 and rounded once."""
    ASM: tl.constexpr = _SUM_BF16 if tl.bfloat16 == DTYPE else _SUM_FP16 if tl.float16 == DTYPE else _SUM_FP32
    a, b, c, d = tl.inline_asm_elementwise(
        ASM, "=r,=r,=r,=r,l,r", [addresses, mask.to(tl.int32)], (tl.int32, tl.int32, tl.int32, tl.int32), False, 1
    )
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (addresses.shape[0], 4))


@triton.jit
def store(addresses: tl.tensor, words: tl.tensor, mask: tl.tensor) -> None:
    even, odd = tl.split(tl.reshape(words, (addresses.shape[0], 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    tl.inline_asm_elementwise(_STORE, "=r,l,r,r,r,r,r", [addresses, a, b, c, d, mask.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def fence(mask: tl.tensor) -> None:
    """Orders accesses to one memory through its two addresses, the multicast one and the ordinary one."""
    tl.inline_asm_elementwise(_FENCE, "=r,r", [mask.to(tl.int32)], tl.int32, False, 1)
