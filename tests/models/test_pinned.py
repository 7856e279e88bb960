"""The most used families keep their shapes, placements, ops and collectives. Checkpoints depend on the first two."""

import json
from pathlib import Path

import pytest

import tp_triton as tp
from tests.support import pins, ranks
from tests.support.models import CONFIGS, DECODERS, batch, build

WAYS = {"default": {}, "layout 1": dict(dense_shapes=False), "options": dict(sequence_parallel=True, fused_loss=True)}


def observe(mesh, family, folder):
    found = {}
    for way, options in WAYS.items():
        if way != "options" or family in DECODERS:
            model = tp.parallelize(build(family), mesh, **options)
            with tp.explain() as trace:
                model(**batch(family)).loss.backward()
            found[f"{family}, {mesh.size()} ranks, {way}"] = dict(parameters=pins.layout(model), **pins.work(trace))
    if mesh.get_local_rank() == 0:
        Path(folder, "found.json").write_text(json.dumps(found))


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_family_is_sharded_and_runs_as_it_was_pinned(family, count, tmp_path, request):
    ranks.pool.run(__name__, "observe", dict(mesh=count, family=family, folder=tmp_path), fallback=True)
    found, pinned = json.loads((tmp_path / "found.json").read_text()), pins.read("families")
    if request.config.getoption("--write-docs"):
        pins.write("families", pinned := pinned | found)
    assert found == {key: pinned[key] for key in found}
