"""A sharded model's own `save_pretrained` and `push_to_hub`, called as dense scripts call them."""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from safetensors.torch import load

import tp_triton as tp
from tests.support.helpers import assert_equal
from tests.support.models import adapted, pair, save_dense, wait

hub = pytest.importorskip("huggingface_hub")
pytestmark = pytest.mark.fallback


def contents(folder):
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return {name: load(data) if name.endswith(".safetensors") else data for name, data in files.items()}


def assert_same_files(mine, theirs):
    assert mine.keys() == theirs.keys()
    for name, content in mine.items():
        if isinstance(content, dict):
            assert_equal(content, theirs[name])
        else:
            assert content == theirs[name]


@pytest.mark.parametrize("family", ["llama", "gpt_neox"])
def test_the_usual_ways_to_call_it_write_the_dense_models_files(mesh, family, tmp_path):
    """Llama's heads do not divide, and GPT-NeoX is stored under other names than it has."""
    (ours, dense), first = pair(mesh, family), mesh.get_local_rank() == 0
    whole = tp.full_state_dict(ours)
    for place, (keywords, own) in enumerate(
        [
            (dict(safe_serialization=True), {}),
            (dict(variant="tuned", save_original_format=False), {}),
            ({}, dict(state_dict=ours.state_dict(), is_main_process=first)),
            ({}, dict(state_dict=whole if first else {})),  # as accelerate's get_state_dict gives it
        ]
    ):
        ours.save_pretrained(tmp_path / f"ours{place}", **keywords, **own)
        save_dense(dense, tmp_path / f"theirs{place}", mesh, **keywords)
        assert_same_files(contents(tmp_path / f"ours{place}"), contents(tmp_path / f"theirs{place}"))
    wait(mesh)
    ours.save_pretrained(tmp_path / "ours1", variant="tuned", max_shard_size="20kB")
    assert "model.tuned.safetensors" not in os.listdir(tmp_path / "ours1")
    loaded = type(dense).from_pretrained(tmp_path / "ours1", variant="tuned")
    assert_equal(loaded.state_dict(), dense.cpu().state_dict())
    ours.save_pretrained(tmp_path / "unwritten", is_main_process=False)
    with pytest.raises(ValueError, match="distributed_checkpoint"):
        ours.save_pretrained(tmp_path / "unwritten", distributed_checkpoint=True)
    assert not (tmp_path / "unwritten").exists()


@contextmanager
def stand_in_hub(failure=None):
    """Yields the commits, as their keywords and their files."""
    commits = []

    def commit(operations, **keywords):
        if failure:
            raise failure
        files = {each.path_in_repo: Path(each.path_or_fileobj).read_bytes() for each in operations}
        commits.append((keywords, files))
        return "the commit"

    with ExitStack() as stack:
        made = SimpleNamespace(repo_id="me/tuned")
        stack.enter_context(mock.patch.object(hub.HfApi, "create_repo", return_value=made))
        stack.enter_context(mock.patch.object(hub.HfApi, "create_commit", side_effect=commit))
        stack.enter_context(mock.patch.object(hub.ModelCard, "load", side_effect=hub.errors.EntryNotFoundError("")))
        yield commits


def test_the_first_rank_pushes_what_the_dense_model_would(mesh, tmp_path):
    (ours, dense), first = pair(mesh, "llama"), mesh.get_local_rank() == 0
    with stand_in_hub() as commits:
        assert ours.push_to_hub("tuned", commit_message="Tuned") == ("the commit" if first else None)
        ours.save_pretrained(tmp_path, push_to_hub=True, repo_id="tuned", commit_message="Tuned")
        assert len(commits) == 2 * first
        if first:
            dense.push_to_hub("tuned", commit_message="Tuned")
            for keywords, files in commits[:2]:
                assert keywords == commits[2][0] and files.keys() == commits[2][1].keys()
                assert_equal(load(files["model.safetensors"]), load(commits[2][1]["model.safetensors"]))
        adapted(ours).push_to_hub("tuned")
        assert not first or {"adapter_model.safetensors", "adapter_config.json"} < commits[-1][1].keys()
    with stand_in_hub(OSError("the quota is used up")), pytest.raises(OSError, match="the quota is used up"):
        ours.push_to_hub("tuned")


def test_the_first_rank_alone_raises_and_the_group_goes_on(mesh, tmp_path):
    model = pair(mesh, "gpt2")[0]
    with mock.patch("tp_triton.comm.meeting.FIRST_RANKS_PATIENCE_SECONDS", 0.1), stand_in_hub() as commits:
        for call in (model.save_pretrained, model.push_to_hub) if mesh.get_local_rank() == 0 else ():
            with pytest.raises(RuntimeError, match=r"ranks \[1\] did not call.*on every rank"):
                call(str(tmp_path))
    assert not (commits or os.listdir(tmp_path))
    wait(mesh)
    model.save_pretrained(tmp_path)
    assert "model.safetensors" in os.listdir(tmp_path)
