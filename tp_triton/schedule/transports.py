"""The user's choice between the process group and peer memory, and what is assumed of peer memory until it is tuned."""

import os
from dataclasses import replace

from tp_triton.schedule.profiles import Curve, Peer, Profile

TRANSPORTS = ("auto", "nccl", "peer")
TRANSPORT, BUFFER = "TP_TRITON_TRANSPORT", "TP_TRITON_PEER_MIB"
DEFAULT_MIB, MOST_MIB = 384, 16384  # the default holds three bf16 messages of 8192 tokens at a hidden size of 8192
# The kernel itself copies a message this small into and out of the buffer. Its few SMs would be slow at a larger one.
IN_KERNEL_BYTES = 2**18

# An all-reduce on 4 blocks of 8 H100s in bf16, in microseconds. From 1 to 256 MiB, it was measured by the authors of
# TokenWeave (microsoft/tokenweave, figure 10), and up to 256 KiB by those of yifuwang/symm-mem-recipes (issue 3).
_MULTIMEM: Curve = (
    (2**18, 12),
    *((2 ** (20 + i), us) for i, us in enumerate((17, 20, 28, 45, 76, 138, 262, 509, 1002))),
)
_MULTIMEM_SMS, _PLAIN_SMS = 4, 24
# NCCL from 1 to 128 MiB, as reported in vllm-project/vllm issue 42324, whose hardware we could not confirm.
_NEWER_NCCL = (25, 37, 50, 76, 121, 195, 316, 561)


def asked() -> tuple[str, str]:
    """The two variables as they are, for the ranks to compare before any of them raises."""
    return os.environ.get(TRANSPORT) or "auto", os.environ.get(BUFFER) or str(DEFAULT_MIB)


def settings() -> tuple[str, int]:
    """One of `TRANSPORTS`, and the buffer's bytes."""
    transport, mib = asked()
    if transport not in TRANSPORTS:
        raise ValueError(f"{TRANSPORT} must be one of {', '.join(TRANSPORTS)}, not {transport!r}")
    if not (mib.isdecimal() and len(mib) < 20 and 1 <= int(mib) <= MOST_MIB):
        raise ValueError(f"{BUFFER} must be a whole number of MiB from 1 to {MOST_MIB}, not {mib!r}")
    return transport, int(mib) * 2**20


def assumed_peer(profile: Profile, multicast: bool) -> Peer:
    """A reduce-scatter or an all-gather moves the full message one way, so it is assumed to take as long."""
    sms = max(1, min(_MULTIMEM_SMS if multicast else _PLAIN_SMS, profile.sms // 4))
    if multicast:
        return Peer("peer memory on the published multimem curve", _MULTIMEM, _MULTIMEM, sms, True)
    return Peer("peer memory, assumed as fast as the process group", profile.all_reduce, profile.scatter, sms, False)


def in_use(profile: Profile, transport: str, nbytes: int, multicast: bool | None = None) -> Profile:
    """`profile` with a `peer` only if that may carry messages. `multicast` is None until the buffer exists."""
    peer = profile.peer if profile.peer and multicast in (None, profile.peer.multicast) else None
    if transport == "peer":
        peer = peer or assumed_peer(profile, bool(multicast))
    if transport == "nccl" or peer is None:
        return replace(profile, peer=None) if profile.peer else profile
    found = replace(profile, peer=replace(peer, nbytes=nbytes, always=transport == "peer"))
    curves = {"all_reduce": peer.all_reduce, "reduce_scatter": peer.scatter}
    wins = transport == "peer" or any(found.by_peer(kind, size) for kind in curves for size, _ in curves[kind])
    return found if wins else replace(profile, peer=None)


def on_newer_nccl(profile: Profile) -> Profile:
    """With another machine's all-reduce curve, which is for 8 H100s."""
    curve = (
        *(point for point in profile.all_reduce if point[0] < 2**20),
        *((2 ** (20 + i), us) for i, us in enumerate(_NEWER_NCCL)),
    )
    return replace(profile, source="a newer NCCL's published curve", all_reduce=curve, peer=None)
