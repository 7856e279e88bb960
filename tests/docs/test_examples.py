"""The examples that take a Hugging Face model."""

import io
import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from tests.support.commands import ROOT, script
from tests.support.models import build, transformers, wait, with_tokenizer
from tests.support.trainers import launched, on_all_ranks

pytestmark = on_all_ranks


@pytest.fixture
def folder(tmp_path):
    return with_tokenizer(tmp_path)


def run_example(name, *arguments):
    """What the script prints, on ranks that are already running. They outlive it, so their group stays."""
    with (
        mock.patch.dict(os.environ, WORLD_SIZE=str(dist.get_world_size()), RANK=str(dist.get_rank())),
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        mock.patch.object(dist, "destroy_process_group"),
        redirect_stdout(io.StringIO()) as printed,
    ):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return printed.getvalue()


@pytest.mark.long
def test_the_examples_fine_tune_resume_and_generate(mesh, folder, tmp_path):
    def losses():
        printed = run_example("finetune.py", "--model", folder, "--out", tmp_path, "--steps=4", "--save-every=2")
        wait(mesh)
        return re.findall(r"step +(\d) +loss (\S+)", printed)

    first, tuned, unbroken = mesh.get_rank() == 0, tmp_path / "model", losses()
    if first:
        (tmp_path / "steps/4/.metadata").unlink()  # as if it had been stopped while it saved
    wait(mesh)
    assert losses() == unbroken[2:] and len(unbroken) == 4 * first

    printed = run_example("generate.py", "--model", tuned, "--prompt", "Each rank", "--tokens", 6)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)
    dense = transformers.AutoModelForCausalLM.from_pretrained(tuned)
    tokens = dense.generate(**tokenizer("Each rank", return_tensors="pt"), max_new_tokens=6)
    assert printed.endswith(tokenizer.decode(tokens[0]) + "\n") == first


@pytest.mark.parametrize("name", ["finetune.py", "gpt.py", "lightning_strategy.py"])
def test_an_example_that_needs_torchrun_says_so(name, tmp_path, monkeypatch, capsys):
    if "lightning" in name:
        pytest.importorskip("lightning")
    monkeypatch.setattr(sys, "argv", [name] if name == "gpt.py" else [name, "--out", str(tmp_path)])
    with pytest.raises(SystemExit):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert "start it with torchrun" in capsys.readouterr().err


def assert_tuned(folder, tuned):
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(path) for path in (folder, tuned))
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 0.01


def test_the_trainer_example_trains_and_resumes(mesh, folder, tmp_path):
    for steps in (2, 3):
        with launched():
            printed = run_example("trainer.py", "--model", folder, "--out", tmp_path / "run", "--steps", steps)
        assert printed.count("'grad_norm'") == (4 - steps) * (mesh.get_rank() == 0)
    assert_tuned(folder, tmp_path / "run")


@pytest.mark.long
def test_the_lightning_example_trains_and_resumes(mesh, folder, tmp_path):
    pytest.importorskip("lightning")
    steps = []
    for epochs in (1, 2):
        with launched(), mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="test", GROUP_RANK="0"):
            printed = run_example("lightning_strategy.py", "--model", folder, "--out", tmp_path, "--epochs", epochs)
        steps += map(int, re.findall(r"step +(\d+) +loss", printed))
    assert steps == list(range(1, 21)) * (mesh.get_rank() == 0)
    assert_tuned(folder, tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "results"), [("lora.py", ["adapter", "merged"]), ("grpo.py", ["model"])])
def test_one_changed_line_gives_the_dense_scripts_weights(folder, name, results, tmp_path):
    """The ranks start as under torchrun, with no process group. The dense script runs in one process."""
    (start := build("llama", num_hidden_layers=1, eos_token_id=93)).save_pretrained(folder)
    ours = (ROOT / "examples" / name).read_text()
    assert ours.count("tp.") == 1
    dense = ours.replace("import tp_triton as tp", "").replace("tp.", "transformers.AutoModelForCausalLM.")
    (tmp_path / name).write_text(dense)
    for path, out, count in ((ROOT / "examples" / name, "ours", 2), (tmp_path / name, "dense", 1)):
        script(path, "--model", folder, "--out", tmp_path / out, "--steps", 2, count=count)
    for result in results:
        mine, theirs = (load_file(*(tmp_path / out / result).glob("*.safetensors")) for out in ("ours", "dense"))
        torch.testing.assert_close(mine, theirs, rtol=0, atol=1e-5)
    trained = "model.layers.0.mlp.down_proj.weight"
    assert (mine[trained] - start.state_dict()[trained].cpu()).abs().max() > 5e-5
