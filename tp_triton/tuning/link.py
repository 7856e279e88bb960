"""What only real ranks can measure: the link's curve, and which schedule is fastest over it.

Every rank calls these together. Each choice is made from figures that all of them hold, so none is left waiting.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm import measuring
from tp_triton.comm.agreement import describe, exchange
from tp_triton.comm.groups import link_named, locate
from tp_triton.schedule import chunks as schedule
from tp_triton.schedule.profiles import Profile
from tp_triton.schedule.ways import PLAIN, Way, ways
from tp_triton.timer import Timer
from tp_triton.tuning.shard import Shard, unplugged

MESSAGE_BYTES = (*measuring.MESSAGE_BYTES, 2**28)
_SCHEDULES = 4  # of the model's best, besides one chunk
_LINK_SMS = (4, 8, 16, 24, 32)
_LEAST_TOKENS = 2048  # fewer are bound by launches, and do not show what the link takes from a GEMM


def slowest(mesh: DeviceMesh, us: float) -> float:
    return max(exchange(mesh.get_group(), us, "a timing"))


def measure_link(mesh: DeviceMesh, base: Profile, timer: Timer, sizes: Sequence[int] = MESSAGE_BYTES) -> Profile:
    """`base`, with what a group measures when it first opens, at these sizes and with no limit on the time."""
    with (link := link_named(locate(mesh)[0])).under(base):
        return replace(measuring.measure(link, timer, sizes), source="link measured by tp-triton tune")


def _time_schedules(
    mesh: DeviceMesh,
    shard: Shard,
    layer: str,
    tokens: int,
    options: Sequence[tuple[int, ...]],
    base: Profile,
    timer: Timer,
    way: Way = PLAIN,
) -> tuple[dict[tuple[int, ...], float], dict[str, str]]:
    """The slowest rank's time for the forward pass under each of `options` that runs, and why the others do not."""
    key, (group, ranks, rank) = schedule.key(way.of(shard.work(layer), tokens, base)[0], tokens), locate(mesh)
    base = replace(base, peer=replace(base.peer, always=True) if way.peer and base.peer else None)
    shard = shard._replace(chunks=None)  # or it would ignore the schedule
    inputs, times, failures = None, {}, {}
    for sizes in dict.fromkeys(options):
        profile, failure = replace(base, confirmed=((key, sizes),)), None
        try:  # first with nothing sent: a rank that raised between collectives would break the group
            inputs = inputs or shard.inputs(layer, tokens, mesh.device_type)
            with unplugged(ranks, rank, profile) as silent:
                timer(shard.call(layer, inputs, silent))
        except Exception as error:
            failure = f"rank {mesh.get_rank()} raised {describe(error)}"
        if failed := [theirs for theirs in exchange(mesh.get_group(), failure, "a schedule's trial") if theirs]:
            failures[str(list(sizes))] = failed[0]
            continue
        with link_named(group).under(profile):
            if link_named(group).profile is profile:
                times[sizes] = slowest(mesh, timer(shard.call(layer, inputs, group)))
            else:
                failures[str(list(sizes))] = f"no communicator of {profile.link_sms} SMs could be made"
    return times, failures


def race(
    mesh: DeviceMesh,
    shard: Shard,
    layer: str,
    tokens: int,
    options: Sequence[tuple[int, ...]],
    base: Profile,
    timer: Timer,
    way: Way = PLAIN,
) -> dict[str, Any]:
    """The layer's forward pass in one chunk and under each of `options`, by the slowest rank's time.

    They all run in that `way`. The baseline is always one chunk on the process group.
    """
    whole, timed = (schedule.bucket(tokens),), partial(_time_schedules, mesh, shard, layer, tokens)
    times, failures = timed([whole, *options], base, timer, way)
    baseline, refusals = (times, failures) if way == PLAIN else timed([whole], base, timer)
    if whole not in baseline or whole not in times:
        raise RuntimeError(f"the {layer} does not run at {tokens} tokens: {(failures | refusals)[str(list(whole))]}")
    best = min(times, key=times.__getitem__)
    return {
        "key": schedule.key(way.of(shard.work(layer), tokens, base)[0], tokens),
        "layer": layer,
        "tokens": tokens,
        "transport": "peer" if way.peer else "nccl",
        "last_gemm_only": way.last_only,
        "one_chunk_us": baseline[whole],
        "chunks": list(best),
        "us": times[best],
        "times_us": {str(list(sizes)): us for sizes, us in times.items()},
        "rejected": failures,
    }


def measure_link_sms(mesh: DeviceMesh, shard: Shard, tokens: int, profile: Profile, timer: Timer) -> Profile:
    """`profile`, with as many SMs for the capped communicator as make an MLP in four chunks fastest.

    With more its transfers are faster, and the overlapped GEMMs slower. So the link is measured afterwards.
    """
    times, quarters = {}, (schedule.bucket(tokens) // 4,) * 4
    for count in _LINK_SMS if tokens >= _LEAST_TOKENS else ():
        if 4 * count <= profile.sms:
            found, _ = _time_schedules(mesh, shard, "mlp", tokens, [quarters], replace(profile, link_sms=count), timer)
            if found:
                times[count] = found[quarters]
    return replace(profile, link_sms=min(times, key=times.__getitem__, default=profile.link_sms))


def confirm_schedules(
    mesh: DeviceMesh, shard: Shard, tokens: Sequence[int], profile: Profile, timer: Timer
) -> tuple[Profile, list[dict[str, Any]]]:
    """Races the model's best schedules. Returns `profile` with the winners added, and a row for each race."""
    rows, confirmed = [], dict(profile.confirmed)
    layers = ("row", "block") if shard.sizes.experts else ("row", "mlp", shard.layers()[-1])
    with link_named(locate(mesh)[0]).under(profile):  # one communicator for all the races
        for count in tokens:
            for layer in dict.fromkeys(layers) if count > schedule.TILE_ROWS else ():
                raced = []
                for way in ways(shard.work(layer), count, profile):
                    work, machine = way.of(shard.work(layer), count, profile)
                    ranked = schedule.candidates(work, schedule.bucket(count), machine)[:_SCHEDULES]
                    raced.append(race(mesh, shard, layer, count, [sizes for _, sizes in ranked], profile, timer, way))
                    confirmed.pop(raced[-1]["key"], None)
                # A layer takes peer memory's measured schedule if there is one, so that is kept only where it won.
                for row in (raced[0], min(raced, key=lambda row: row["us"])):
                    confirmed[row["key"]] = tuple(row["chunks"])
                rows += raced
    return replace(profile, confirmed=tuple(confirmed.items())), rows
