"""Inputs for a model of any type, and holding its results to the dense model's."""

import copy
import warnings

import torch

import tp_triton as tp
from tests.support.models import IMAGE_TOKEN, gradients
from tests.support.ranks import DEVICE


def tokens(rows=3, length=9):
    """Of another shape than those with which `parallelize` tries its small copy."""
    ids = torch.randint(3, 100, (rows, length), generator=torch.Generator().manual_seed(5)).to(DEVICE)
    return dict(input_ids=ids, labels=ids)


def inputs_for(model):
    """Tokens, images or speech. A vision-language model gets an image in each row."""
    given, generator = tokens(), torch.Generator().manual_seed(5)

    def numbers(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE)

    if model.main_input_name == "input_features":
        return dict(input_features=numbers(3, 8, 16), labels=given["labels"])
    if model.main_input_name == "pixel_values":
        return dict(pixel_values=numbers(3, 3, 8, 8), labels=given["labels"][:, 0] % 2)
    if model.config.model_type == "qwen2_5_vl":  # whose four patches are merged into one token
        given["input_ids"][:, :2] = torch.tensor([122, IMAGE_TOKEN])
        grid = torch.tensor([[1, 2, 2]] * 3, device=DEVICE)
        kinds = (given["input_ids"] == IMAGE_TOKEN).int()
        return given | dict(pixel_values=numbers(12, 96), image_grid_thw=grid, mm_token_type_ids=kinds)
    if model.config.model_type in ("llava", "gemma3"):
        given["input_ids"][:, 1:5] = IMAGE_TOKEN
        return given | dict(pixel_values=numbers(3, 3, 8, 8))
    return given


def results(model, inputs):
    """The logits, or without labels the first output; the loss; and every gradient."""
    model.zero_grad()
    out = model(**inputs)
    first = out.get("logits") if "labels" in inputs else out[0]
    loss = out.loss if "labels" in inputs else (first * torch.arange(first.shape[-1], device=DEVICE).cos()).mean()
    loss.backward()
    return {"loss": loss.detach()} | ({"output": first.detach()} if torch.is_tensor(first) else {}) | gradients(model)


def assert_as_dense(found, expected):
    """fp32 sums in another order. A misplaced or unsummed shard is off by a thousand times this."""
    assert found.keys() == expected.keys()
    floor = 1e-6 * max(value.abs().max().item() for name, value in expected.items() if name not in ("loss", "output"))
    for name, value in expected.items():
        atol = 2e-4 * value.abs().max().item() + floor
        torch.testing.assert_close(found[name], value, rtol=0, atol=atol, msg=lambda text: f"{name}: {text}")  # noqa: B023


def sharded(dense, mesh, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*are replicated on every rank")
        return tp.parallelize(copy.deepcopy(dense), mesh, **options)
