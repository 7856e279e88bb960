"""The ways to run a layer's call, each with its own best chunks: by which transport, and chunking which GEMMs."""

from collections.abc import Sequence
from typing import NamedTuple

from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.transports import IN_KERNEL_BYTES
from tp_triton.schedule.work import Kind, Send, Work


class Way(NamedTuple):
    peer: bool = False  # its messages go through peer memory
    last_only: bool = False  # an MLP's first GEMM takes all the tokens at once, on all SMs

    def of(self, work: Work, tokens: int, profile: Profile) -> tuple[Work, Profile]:
        """What the cost model is given for it. `tokens` counts those of all ranks."""
        copies = self.peer and work.message_bytes("all_reduce", tokens) > IN_KERNEL_BYTES
        changed = work._replace(peer=self.peer, copies=copies, last_only=self.last_only)
        return changed, profile.over_peer if self.peer else profile


PLAIN = Way()


def _sends(work: Work, backward: bool) -> list[list[Kind]]:
    """Of each run of the pipeline."""
    stages = work.backward() if backward else work.forward()
    return [[step.kind for step in stage.steps if isinstance(step, Send) and not step.width] for stage in stages]


def buffer_bytes(work: Work, tokens: int, backward: bool) -> int:
    """Each message of one run of the pipeline has its own place in the buffer."""
    return max(sum(work.message_bytes(kind, tokens) for kind in kinds) for kinds in _sends(work, backward))


def ways(work: Work, tokens: int, profile: Profile, backward: bool = False, free: bool = True) -> list[Way]:
    """Those that are allowed, the plainest first. A call is not `free` where the user has set its chunks."""
    peer, transports = profile.peer, [False]
    if peer and 0 < buffer_bytes(work, tokens, backward) <= peer.nbytes:
        transports = [True] if peer.always else [False, True]
    # With NCCL's 16 SMs and slow small messages, chunking only the last GEMM models no better, so it is not searched.
    last_only = True in transports and free and not backward and work.layer == "mlp" and not work.sequence_parallel
    return [Way(by_peer) for by_peer in transports] + ([Way(True, True)] if last_only else [])


def peer_wins(work: Work, sizes: Sequence[int], profile: Profile, backward: bool) -> bool:
    """Whether peer memory may carry each message of these chunks. `sizes` count all ranks' tokens."""
    kinds = {kind for kinds in _sends(work, backward) for kind in kinds}
    return all(profile.by_peer(kind, work.message_bytes(kind, size)) for kind in kinds for size in {*sizes})
