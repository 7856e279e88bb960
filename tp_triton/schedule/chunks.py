"""How many chunks, and how large. Pure functions of sizes and an agreed profile, so every rank gets one answer."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from tp_triton.kernels.config import cdiv
from tp_triton.schedule import cost
from tp_triton.schedule.cost import best_backward, total_us
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.search import TILE_ROWS, search_for
from tp_triton.schedule.ways import PLAIN, Way, buffer_bytes, peer_wins, ways
from tp_triton.schedule.work import Work

_LEAST_GAIN = 1.05  # the model is rough, and one chunk cannot lose
_NOTHING_TO_HIDE = "no chunk would have anything to hide"


class Schedule(NamedTuple):
    sizes: tuple[int, ...]  # one rank's tokens in each chunk
    reason: str
    measured: bool = False
    beside: int = 0  # backward: how many of the weights' gradients overlap with the input's reduction
    way: Way = PLAIN


class _Passes(NamedTuple):
    """Those that a schedule is chosen for."""

    forward: bool
    backward: bool


def plan(work: Work, tokens: int, chunks: int | None, profile: Profile, training: bool = False) -> Schedule:
    """The forward pass. `tokens` are those that one rank holds: under sequence parallelism, its slice.

    There the backward pass has to take the same chunks, so in `training` they are chosen for both together.
    """
    total, best = tokens * work.slices, dict[bool, Schedule]()
    # A reentrant checkpoint runs the forward pass both ways, and a router must then get the same chunks, and so bits.
    passes = _Passes(True, training and work.sequence_parallel and work.mixture is None)

    def time_us(found: Schedule) -> float:
        own, machine = found.way.of(work, total, profile)
        return _time(own, [size * work.slices for size in found.sizes], machine, passes)

    for way in ways(work, total, profile, free=chunks is None):
        own, machine = way.of(work, total, profile)
        found, rival = _chunks(own, tokens, chunks, machine, passes)._replace(way=way), best.get(way.peer)
        if rival is None:
            best[way.peer] = found
        elif found.measured or (not rival.measured and len(found.sizes) > 1 and time_us(found) < time_us(rival)):
            best[way.peer] = found._replace(reason=f"only the last GEMM is chunked; {found.reason}")
    return _by_transport(work, total, profile, list(best.values()), False)


def _by_transport(work: Work, tokens: int, profile: Profile, found: list[Schedule], backward: bool) -> Schedule:
    """`found` has the best schedule of each transport that is allowed, with peer memory's last."""
    if len(found) == 1:
        if profile.peer and (needed := buffer_bytes(work, tokens, backward)) > profile.peer.nbytes:
            note = f"its messages need {cdiv(needed, 2**20)} MiB, and the peer buffer has {profile.peer.nbytes >> 20}"
            return found[0]._replace(reason=f"{found[0].reason}; {note}")
        return found[0]
    group, peer = found
    if not peer_wins(work, [size * work.slices for size in peer.sizes], profile, backward):
        return group
    if not backward and (peer.measured or group.measured):  # the tuner keeps peer memory's only where it won
        return peer if peer.measured else group

    def device_us(one: Schedule) -> float:
        own, machine = one.way.of(work, tokens, profile)
        return cost.device_us(own, [size * work.slices for size in one.sizes], machine, backward)

    return min(found, key=device_us)


def _chunks(work: Work, tokens: int, chunks: int | None, profile: Profile, passes: _Passes) -> Schedule:
    slices = work.slices
    if work.layer == ("column" if passes.forward else "row") and not work.sequence_parallel:
        return Schedule(_cut(tokens, ()), _NOTHING_TO_HIDE)
    if chunks is not None:
        return Schedule(even_sizes(tokens, chunks, slices), f"chunks={chunks}")
    if work.ranks == 1:
        return Schedule(_cut(tokens, ()), "one rank has nothing to hide")
    if tokens * slices <= TILE_ROWS:
        return Schedule(_cut(tokens, ()), "the tokens fit in one tile")
    return _fit(work, tokens, profile, passes)


def plan_backward(work: Work, tokens: int, chunks: int | None, profile: Profile) -> Schedule:
    """The forward pass's chunks, for work that `keeps_chunks`.

    Otherwise the weights' gradients hide the reduction, and only a layer whose weights are frozen is chunked.
    """
    found = plan(work, tokens, chunks, profile, True) if work.keeps_chunks else Schedule((tokens,), _NOTHING_TO_HIDE)
    if work.ranks == 1 or not tokens:
        return found
    total, options = tokens * work.slices, []
    for way in ways(work, total, profile, backward=True):
        own, machine = way.of(work, total, profile)
        if work.frozen and not work.keeps_chunks:
            found = _chunks(own, tokens, chunks, machine, _Passes(False, True))
        options.append(found._replace(way=way))
        if work.layer != "row" and (work.adapters or not work.frozen):
            beside = best_backward(own, [size * work.slices for size in found.sizes], machine)[1]
            whose = "adapters'" if work.frozen else "weights'"
            reason = f"modelled best with {beside} of the {whose} gradients overlapping the all-reduce"
            reason = f"{found.reason}; {reason}" if work.sequence_parallel or work.frozen else reason
            options[-1] = options[-1]._replace(reason=reason, beside=beside)
    return _by_transport(work, total, profile, options, True)


def forget() -> None:
    """Makes every token count new again, for a benchmark. What is prepared once for each kind of layer stays."""
    _fit.cache_clear()
    _choose.cache_clear()
    cost.forget()


def _time(work: Work, sizes: Sequence[int], profile: Profile, passes: _Passes) -> float:
    forward_us = total_us(work, sizes, profile) if passes.forward else 0.0
    return forward_us + (best_backward(work, sizes, profile)[0] if passes.backward else 0.0)


def bucket(tokens: int) -> int:
    """Rounds up to whole tiles and to 16 steps an octave, so that a changing token count seldom searches."""
    step = max(TILE_ROWS, 1 << max(tokens.bit_length() - 5, 0))
    return cdiv(tokens, step) * step


def key(work: Work, tokens: int) -> str:
    """The name of a measured schedule in `Profile.confirmed`. `tokens` counts those of all ranks."""
    layer = work.layer + ("+gated" if work.gated else "") + ("+sp" if work.sequence_parallel else "")
    layer += ("+peer" if work.peer else "") + ("+last" if work.last_only else "")
    if work.adapters:
        layer += f"+lora {','.join(map(str, work.adapters))}" + ("+dropout" if work.dropout else "")
    if work.mixture:
        layer += "+{1} of {0} experts {2} wide".format(*work.mixture)
    widths = "x".join(map(str, (work.hidden, *work.widths)))
    return f"{layer}|{widths}|{work.ranks} ranks|{work.itemsize}>{work.reduce_itemsize} bytes|{bucket(tokens)}"


def candidates(work: Work, tokens: int, profile: Profile) -> list[tuple[float, tuple[int, ...]]]:
    """The modelled time and sizes of the best schedule of each length, best first. `tokens` is a `bucket`."""
    return sorted(search_for(work, profile, False, True).best_cuts(tokens, thorough=True))


@lru_cache(maxsize=64)
def _fit(work: Work, tokens: int, profile: Profile, passes: _Passes) -> Schedule:
    """Similar token counts share a schedule, which is skipped if it would be slower than one chunk."""
    slices = work.slices
    chosen = _choose(work, bucket(tokens * slices), profile, passes)
    sizes = _cut(tokens, (end // slices for end in accumulate(chosen.sizes[:-1])))
    # It was chosen for the bucket's largest count. With fewer tokens, its last chunk may be too small to pay.
    if len(sizes) > 1 and not chosen.measured:
        cut_us, whole_us = (_time(work, [n * slices for n in cut], profile, passes) for cut in (sizes, [tokens]))
        if cut_us > whole_us:
            reason = f"modelled, the best chunks for {bucket(tokens * slices)} tokens lose here; {profile.source}"
            return Schedule((tokens,), reason)
    return chosen._replace(sizes=sizes)


@lru_cache(maxsize=4096)
def _choose(work: Work, tokens: int, profile: Profile, passes: _Passes) -> Schedule:
    if passes.forward and profile.confirmed and (measured := dict(profile.confirmed).get(key(work, tokens))):
        return Schedule(measured, "measured fastest by tp-triton tune", measured=True)
    cuts = search_for(work, profile, passes.backward, passes.forward).best_cuts(tokens)
    (whole_us, _), (best_us, sizes) = cuts[0], min(cuts)
    modelled = "modelled, forward and backward," if all(passes) else "modelled"
    if whole_us < _LEAST_GAIN * best_us:
        return Schedule((tokens,), f"{modelled} {whole_us:.0f} us, and no split gains 5%; {profile.source}")
    return Schedule(sizes, f"{modelled} {best_us:.0f} us, against {whole_us:.0f} us in one chunk; {profile.source}")


def _cut(tokens: int, ends: Iterable[int]) -> tuple[int, ...]:
    edges = sorted({0, tokens, *(end for end in ends if end < tokens)})
    return tuple(stop - start for start, stop in pairwise(edges))


def even_sizes(tokens: int, chunks: int, slices: int) -> tuple[int, ...]:
    """Nearly equal pieces, of whole tiles where each piece gets at least one."""
    chunks, tile = min(chunks, tokens), TILE_ROWS // slices or 1
    step = tile if tokens >= tile * chunks else 1
    return _cut(tokens, (cdiv(tokens // step * i, chunks) * step for i in range(1, chunks)))
