"""What release 0.1.0 stored still opens. `released/write.py` says how the files were made."""

import json
import pickletools
from dataclasses import asdict
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tests.helpers import assert_equal, integers, randn
from tests.ranks import DEVICE
from tests.released import write
from tests.tiny_models import assert_close
from tp_triton.kernels.device import INTERPRETER, card_of
from tp_triton.schedule import tables

FOLDER = Path(write.__file__).parent
TABLE = FOLDER / "table.json"


@pytest.mark.fallback
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", write.NAMES)
def test_a_checkpoint_of_two_ranks_opens_whole_and_trains_on(mesh, name):
    expected = load_file(FOLDER / name / "expected.safetensors", DEVICE)
    model, x = write.build(name, mesh), expected["input"]
    optimizer = write.adam(model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    stored = dcp.FileSystemReader(FOLDER / name).read_metadata().state_dict_metadata
    assert {f"model.{key}" for key in state["model"]} == {key for key in stored if key.startswith("model.")}
    # A later PyTorch has settings that the file lacks. Weights and moments are all held to the expected values below.
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=FOLDER / name, process_group=mesh.get_group(), planner=planner)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    dense = {key.removeprefix("dense."): value for key, value in expected.items() if key.startswith("dense.")}
    assert_equal(tp.full_state_dict(model), dense)
    assert_close(write.output(model, x), expected["output"])
    write.step(model, optimizer, x)
    assert_close(write.output(model, x), expected["output after a step"])


@pytest.mark.parametrize("name", write.NAMES)
def test_a_checkpoint_names_no_folder_of_the_machine_that_wrote_it(name):
    words = [value for _, value, _ in pickletools.genops((FOLDER / name / ".metadata").read_bytes())]
    assert name in words and not [word for word in words if isinstance(word, str) and "/" in word]


def as_json(value):
    return json.loads(json.dumps(value))


@pytest.mark.filterwarnings("error")
def test_the_table_opens_with_every_entry_and_field():
    stored, table = json.loads(TABLE.read_text()), tables.read(TABLE)
    assert (len(table.gemms), len(table.links)) == (6, 1)
    for key, entry in stored["gemms"].items():
        assert entry.pop("config").items() <= asdict(table.gemms[key].config).items()
        assert entry.items() <= table.gemms[key]._asdict().items()
    for key, profile in stored["links"].items():
        assert profile.items() <= as_json(asdict(table.links[key])).items()


def test_a_layer_uses_the_tables_gemms(cache):
    (cache / "table.json").write_text(TABLE.read_text().replace(INTERPRETER.name, card_of(torch.device(DEVICE)).name))
    with tp.explain() as trace:
        for width in (128, 256):
            x, weight = (integers(rows, width, dtype=torch.bfloat16, most=1) for rows in (80, 48))
            assert_equal(tp.linear(x, weight), x @ weight.T)
    tuned, cublas = trace.gemms
    assert (tuned.config.block_m, tuned.config.block_n, tuned.config.subtiles, tuned.config.group_m) == (64, 32, 2, 4)
    assert str(cache / "table.json") in tuned.reason and cublas.backend == "cublas"


@pytest.mark.fallback
@pytest.mark.ranks(4)
def test_layers_use_the_tables_confirmed_schedules(mesh):
    """CPUs have no entries, so the ranks look up the card that the table names. A new group has agreed on nothing."""
    look_up = tables.known_profile
    with (
        mock.patch.object(tables, "loaded", lambda: tables.Tables(TABLE)),
        mock.patch.object(tables, "known_profile", lambda card, *rest, **named: look_up(INTERPRETER, *rest, **named)),
    ):
        two = DeviceMesh.from_group(dist.new_subgroups(2)[0], DEVICE)
        for layer, kind, sizes in [
            (tp.ParallelMLP(16, 40, mesh=two), "mlp", (384, 128)),
            (write.build("block", two), "block", (128, 384)),
        ]:
            with tp.explain() as trace, torch.no_grad():
                layer(randn(8, 64, 16))
            assert [choice.sizes for choice in trace.schedules if choice.layer == kind] == [sizes]
