"""Small models with random weights that run the same code as a given one, and seeded inputs for them.

Head counts stay, since they decide which heads a rank gets. Which other numbers of a config can shrink is not known, so
there are several attempts, from the smallest on.
"""

import copy
import re
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tp_triton.models import compat, hints
from tp_triton.models.plan import part_of
from tp_triton.models.recognise import outline_of
from tp_triton.models.roles import dense_class_of
from tp_triton.models.tracing import arguments_of

MOST_PARAMETERS = 200_000_000
_WIDTH = re.compile(
    r"hidden_size|d_model|n_embd|embed(ding)?_size|_dim$|^dim$|d_kv|d_head|d_ssm|_rank$|head_size|kv_channels|_section$"
)
_INNER = re.compile(r"intermediate|ffn_dim|ffn_hidden|^d_ff$|^dff$|n_inner")
_DEPTH = re.compile(r"layers?$|depth$|blocks$")
_EXPERTS = re.compile(r"^(?!.*(shared|zero|top))\w*experts$")
_TOKEN = re.compile(r"token_(ids?|index)$|suppress_tokens$|^(pad|bos|eos|unk|mask)_index$")
_VOCABULARY, _HEAD_DIM = 257, 8
ROWS, LENGTH = 2, 7


class _Cut(NamedTuple):
    depths: dict[int, int]  # for the length of a list of layers, how many of them to keep
    factor: int  # by which widths are divided
    inner: int  # if not 0, an MLP's width. The vocabulary, the experts and the inputs then shrink too.


def layer_outlines(model: nn.Module) -> dict[Any, str]:
    """Each kind of module that is in a list, with the name of the first."""
    found: dict[Any, str] = {}
    for name, module in model.named_modules():
        for key, child in module.named_children() if isinstance(module, nn.ModuleList) else ():
            found.setdefault(outline_of(child), f"{name}.{key}")
    return found


def configs(model: Any, ranks: int) -> Iterator[Any]:
    """Functions that make each attempt's config."""
    depths: dict[int, int] = {}
    for layers in (module for module in model.modules() if isinstance(module, nn.ModuleList) and len(module)):
        kinds = [outline_of(layer) for layer in layers]
        needed = max(min(2, len(kinds)), *(kinds.index(kind) + 1 for kind in kinds))
        depths[len(kinds)] = max(depths.get(len(kinds), 0), needed)
    values, seen = model.config.to_dict(), []
    factors = [factor for factor in (16, 8, 4, 2) if _head_dim(model.config) // factor >= _HEAD_DIM]
    for cut_depths, inner, factor in product((depths, {}), (16 * ranks, 0), (*factors, 1)):
        if (cut := _shrunk(values, _Cut(cut_depths, factor, inner))) not in seen:
            seen.append(cut)
            yield lambda cut=cut: type(model.config).from_dict(cut)


def _head_dim(config: Any) -> int:
    text = vars(config.get_text_config(decoder=True))
    names = type(config.get_text_config(decoder=True)).attribute_map
    size, width, heads = (text.get(names.get(key, key)) for key in ("head_dim", "hidden_size", "num_attention_heads"))
    return size or (width // heads if isinstance(width, int) and isinstance(heads, int) else 64)


def _shrunk(values: dict[Any, Any], cut: _Cut) -> dict[Any, Any]:
    lengths = {value for key, value in values.items() if type(value) is int and _DEPTH.search(str(key))}
    found: dict[Any, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            found[key] = _shrunk(value, cut)
        elif isinstance(value, list | tuple):
            kept = value[: cut.depths.get(len(value))] if len(value) in lengths and "_section" not in key else value
            found[key] = type(value)(_number(str(key), item, values, cut) for item in kept)
        else:
            found[key] = _number(str(key), value, values, cut)
    return found


def _number(key: str, value: Any, values: dict[str, Any], cut: _Cut) -> Any:
    if type(value) is not int:
        return value
    if _DEPTH.search(key):
        return cut.depths.get(value, value)
    if cut.inner:
        patch = values.get("patch_size")
        most = (
            cut.inner if _INNER.search(key)
            else _VOCABULARY if key.endswith("vocab_size") or key.startswith("vocab_size")
            else 32 if _EXPERTS.search(key)
            else 2 * patch if key == "image_size" and type(patch) is int
            else 8 if key.endswith(("max_source_positions", "chunk_size", "d_state", "state_size"))
            else None
        )  # fmt: skip
        if most:
            return min(value, most)
        if _TOKEN.search(key) and value >= _VOCABULARY:
            return 128 + value % 127
    return value // cut.factor if (_WIDTH.search(key) or _INNER.search(key)) and not value % cut.factor else value


class EditedError(ValueError):
    """The model has a kind of layer that this config does not build."""


def classes(model: Any) -> list[Any]:
    """Its own, and for one of the program's, which may take other arguments, those of transformers that it rests on."""
    own, base = dense_class_of(model), dense_class_of(model.base_model)
    if compat.is_builtin(model):
        return [own]
    theirs = [kind for kind in own.__mro__ if kind.__module__.startswith("transformers.models.")]
    return list(dict.fromkeys([own, *theirs[:1], base]))


def _take_edits(model: Any, small: Any) -> None:
    """Those that a copy can have too: switches, and modules without weights, such as another activation."""
    source = model if isinstance(model, type(small)) else model.base_model
    for name, module in list(small.named_modules())[1:]:
        real = compat.base_of(part_of(source, name))
        if not isinstance(real, nn.Module):
            continue
        if dense_class_of(real) is type(module):
            vars(module).update(hints.switches_of(real))
        elif not any(
            list(each.parameters()) or list(each.buffers()) or list(each.children()) for each in (real, module)
        ):
            small.set_submodule(name, copy.deepcopy(real))


def build(model: Any, kind: Any, config: Any, seed: int, every_layer: bool) -> Any:
    """On the CPU, in fp32 and in evaluation mode. Raises ValueError if it is large, or lacks `every_layer`'s kind."""
    with torch.device("meta"):
        blank = kind._from_config(config, dtype=torch.float32)
    if (count := sum(parameter.numel() for parameter in blank.parameters())) > MOST_PARAMETERS:
        raise ValueError(f"it would have {count:,} parameters")
    _take_edits(model, blank)
    theirs = layer_outlines(blank)
    for outline, name in layer_outlines(model).items() if every_layer else ():
        if outline not in theirs:
            raise EditedError(f"{name} is not what the model's config builds")
    small = kind._from_config(config, dtype=torch.float32)
    _take_edits(model, small)
    small.float().eval()
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():  # biases start as zeros, norms as ones and attention as uniform, which would hide faults
        for parameter in small.parameters():
            scale = 0.5 * max(parameter.shape[1:]) ** -0.5 if parameter.dim() > 1 else 0.125
            parameter.nan_to_num_(0, 0, 0).clamp_(-4, 4).add_(torch.randn(parameter.shape, generator=generator) * scale)
    return small.requires_grad_()  # loading unfreezes even a table of positions, so its gradient has to be right


def inputs_for(model: Any, rows: int = ROWS) -> list[dict[str, Tensor]]:
    """On the CPU. The first runs the most of the model, and later ones leave out what it may not take together."""
    config, takes, generator = model.config, arguments_of(model), torch.Generator().manual_seed(0)
    text, vision = config.get_text_config(decoder=True), getattr(config, "vision_config", config)

    def numbers(*shape: int) -> Tensor:
        return torch.rand(rows, *shape, generator=generator) * 2 - 1

    def tokens(length: int) -> Tensor:
        special = [value for key, value in (vars(config) | vars(text)).items() if "token_i" in key]
        plain = torch.tensor([token for token in range(3, min(text.vocab_size, 100)) if token not in special])
        return plain[torch.randint(len(plain), (rows, length), generator=generator)]

    found: dict[str, Tensor] = {}
    if "input_ids" in takes and getattr(text, "vocab_size", None):
        found["input_ids"] = tokens(LENGTH)
        if "attention_mask" in takes:
            found["attention_mask"] = (torch.arange(rows * LENGTH) > 0).long().view(rows, LENGTH).flip(0, 1)
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        found["decoder_input_ids"] = tokens(LENGTH - 2)
    if model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        found["input_features"] = numbers(config.num_mel_bins, 2 * config.max_source_positions)
    if model.main_input_name == "input_values":
        found["input_values"] = numbers(4000)
    optional = {}
    if "pixel_values" in takes and (size := getattr(vision, "image_size", None)):
        sides = (size, size) if isinstance(size, int) else size
        optional["pixel_values"] = numbers(getattr(vision, "num_channels", 3), *sides)
    if "encoder_hidden_states" in takes and isinstance(width := getattr(text, "hidden_size", None), int):
        optional["encoder_hidden_states"] = numbers(3, width)
    return [each for each in ([found | optional] if optional else []) + [found] if each]
