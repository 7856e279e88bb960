"""Which heads a model's own attention module sees on a rank."""

from typing import NamedTuple

import torch

from tp_triton.nn.heads import Heads
from tp_triton.sharding import span


class HeadAssignment(NamedTuple):
    query_count: int
    kv_count: int
    together: int  # query heads that go to one rank: those of a KV head, if one layer computes Q, K and V
    ranks: int
    rank: int

    def heads(self) -> Heads:
        if self.together == 1:
            return Heads.of(self.query_count, self.kv_count, self.ranks, self.rank)
        own = span(self.kv_count, self.ranks, self.rank)
        return Heads(own.start * self.together, own.stop * self.together, own.start, own.stop, self.together, True)

    def queries(self) -> tuple[int, ...]:
        """A rank with none computes zeros in place of the first."""
        own = self.heads()
        return tuple(range(own.q_start, own.q_stop) or range(self.together))

    def keys(self) -> tuple[int, ...]:
        """As `Heads.match` leaves them, so one may come twice."""
        own = self.heads()
        return tuple(own.match(torch.arange(own.kv_start, own.kv_stop, device="cpu"), 0).tolist()) or (0,)

    def counted(self, of_keys: bool) -> tuple[int, ...]:
        """The places, among this rank's, of the heads that it answers for. Over all ranks, each head counts once."""
        own = self.heads()
        queries = range(own.q_start, own.q_stop)
        if not of_keys:
            return tuple(range(len(queries)))
        return tuple(self.keys().index(head // own.group_size) for head in queries if head % own.group_size == 0)
