"""What the releases before 0.2.0 stored still opens. `released/write.py` says how the files were made."""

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
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh

import tp_triton as tp
from tests.released import write
from tests.support.helpers import assert_equal, integers, randn
from tests.support.models import assert_close
from tests.support.ranks import DEVICE
from tp_triton.kernels.device import INTERPRETER, card_of
from tp_triton.schedule import tables

FOLDER = Path(write.__file__).parent
TABLE = FOLDER / "table.json"
PACKED = ("gpt_oss", "phi3")


def resumed(name, mesh, folder, **options):
    model = write.build(name, mesh, **options)
    optimizer = write.adam(model)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    assert {f"model.{key}" for key in state["model"]} == {key for key in stored if key.startswith("model.")}
    if options.get("dense_shapes") is False:  # which is the released layout exactly, with nothing to convert
        assert all(value.shape == stored[f"model.{key}"].size for key, value in state["model"].items())
    # A later PyTorch has settings that the file lacks. Weights and moments are all held to the expected values.
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=folder, process_group=mesh.get_group(), planner=planner)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return model, optimizer


def assert_trains_on(name, model, optimizer):
    expected = load_file(FOLDER / name / "expected.safetensors", DEVICE)
    dense = {key.removeprefix("dense."): value for key, value in expected.items() if key.startswith("dense.")}
    assert_equal(tp.full_state_dict(model), dense)
    assert_close(write.output(model, x := expected["input"]), expected["output"])
    write.step(model, optimizer, x)
    assert_close(write.output(model, x), expected["output after a step"])


@pytest.mark.fallback
@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("dense_shapes", [False, None])
@pytest.mark.parametrize("name", [name for name in write.NAMES if name not in PACKED])
def test_a_checkpoint_of_two_ranks_opens_whole_and_trains_on(mesh, name, dense_shapes):
    assert_trains_on(name, *resumed(name, mesh, FOLDER / name, dense_shapes=dense_shapes))


@pytest.mark.fallback
@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("dense_shapes", [False, None])
@pytest.mark.parametrize("name", PACKED)
def test_so_does_one_with_packed_weights(mesh, name, dense_shapes):
    assert_trains_on(name, *resumed(name, mesh, FOLDER / name, dense_shapes=dense_shapes))


@pytest.mark.fallback
@pytest.mark.parametrize("name", ["block", "gpt2", "gpt2_square", "qwen2"])
def test_a_run_in_the_released_layout_moves_to_the_default_one(mesh, name, tmp_path):
    """In memory, and then through a checkpoint that is saved before the new optimizer's first step."""
    old, old_optimizer = resumed(name, mesh, FOLDER / name, dense_shapes=False)
    optimizer = write.adam(model := write.build(name, mesh))
    model.load_state_dict(old.state_dict())
    optimizer.load_state_dict(old_optimizer.state_dict())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    dcp.save(state, checkpoint_id=tmp_path, process_group=mesh.get_group())
    assert_trains_on(name, model, optimizer)
    assert_trains_on(name, *resumed(name, mesh, tmp_path))


@pytest.mark.fallback
@pytest.mark.parametrize("name", ["gpt2_square", "qwen2"])
def test_a_consolidated_checkpoint_opens_in_the_default_layout(mesh, name, tmp_path):
    dcp_to_torch_save(FOLDER / name, file := tmp_path / f"{mesh.get_rank()}.pt")
    state, model = torch.load(file), write.build(name, mesh)
    optimizer, whole = write.adam(model), StateDictOptions(full_state_dict=True)
    model.load_state_dict(state["model"])
    set_optimizer_state_dict(model, optimizer, state["optimizer"], options=whole)
    assert_trains_on(name, model, optimizer)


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
