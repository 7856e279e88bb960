"""A checkpoint into a model that is already sharded. transformers loads it into a dense stand-in for that model."""

import copy
import os
import re
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tp_triton.comm.agreement import failing_together
from tp_triton.models import compat
from tp_triton.models.compat import INITIALISED, is_pretrained, pretrained_around
from tp_triton.models.initialising import UNSET, computed_buffers
from tp_triton.models.io.config import require_source
from tp_triton.models.io.deferred import is_stored
from tp_triton.models.io.dense import find_files, hub_keywords, read_model
from tp_triton.models.io.files import read_tensors
from tp_triton.models.io.fill import fill, tensors_of
from tp_triton.models.io.stand_in import adapter_of, base_name, dense_class, dense_stand_in, own_name
from tp_triton.nn.state import state_entries, widest_mesh
from tp_triton.sharding import local

_CONFIGS = ("config.json", "generation_config.json", "adapter_config.json")
_SETTINGS = {"config", "dtype", "torch_dtype", "attn_implementation", "experts_implementation", "fusion_config"}
_SETTINGS |= {"adapter", "model_class"}


def load_pretrained(model: nn.Module, source: str | os.PathLike[str], **keywords: Any) -> Any:
    """Reads this rank's slices of a checkpoint into a sharded model, and returns the model.

    Every rank calls it, and if one fails, all raise. transformers reads the checkpoint, as in `from_pretrained`, but
    the model keeps its config and its dtypes. A new LoRA adapter on the meta device is initialised. A misfit raises
    before the model is touched.

    Args:
        model: One that `parallelize` has sharded. It may be on the meta device. If it is not a Hugging Face model, the
            checkpoint must have all its tensors, by their own names.
        source: A hub name, a folder with safetensors files, or one such file.
        keywords: For transformers' `from_pretrained`, such as `revision` or `ignore_mismatched_sizes`. With
            `output_loading_info=True` the result is the model and transformers' report.
    """
    return _load(model, source, keywords, initialise=True)


def restore(model: nn.Module, folder: str) -> None:
    """For resuming. None of the family's initialisation runs, since some, as Youtu's, overwrite what was loaded."""
    _load(model, folder, {}, initialise=False)


def _load(model: nn.Module, source: Any, keywords: dict[str, Any], initialise: bool) -> Any:
    root = compat.unwrapped(getattr(model, "_orig_mod", model))  # inside torch.compile's wrapper
    entries = state_entries(root)  # first: FSDP2 puts its sharded parameters back when asked for its state
    saved = {name: value for names, value in entries if isinstance(value, Tensor) for name in names}
    mesh, wants_report = widest_mesh(root), keywords.get("output_loading_info")
    with failing_together(mesh, f"load {source}"):
        require_source(source)
        if is_pretrained(root):
            dense, report = _read_into_stand_in(root, source, keywords, initialise)
            stored = tensors_of(dense)
            _require_same_adapter(root, dense, source)
        else:
            stored, report = _read_by_name(saved, source, keywords)
        values = _matched(root, saved, stored, source)
        device = mesh.device_type if mesh else "cpu"
        buffers = _computed_buffers(root, set(map(id, saved.values())), device)
    fill(root, values, mesh, source)
    for owner, name, value in buffers:
        setattr(owner, name, value)
    if is_pretrained(root):  # what else transformers learnt from the checkpoint
        learnt = ("generation_config", "all_tied_weights_keys", "_weight_conversions")
        vars(root).update({name: value for name, value in vars(dense).items() if name in learnt})
    return (model, report) if wants_report else model


class _EmptyIsNan(TorchFunctionMode):
    """transformers makes a missing tensor by `empty_like`. It stays uninitialised unless the family's code knows it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result.fill_(torch.nan) if function is torch.empty_like and result.is_floating_point() else result


def _read_into_stand_in(root: Any, source: Any, keywords: dict[str, Any], initialise: bool) -> tuple[Any, Any]:
    from transformers import PreTrainedConfig

    hub, dense, config = hub_keywords(keywords), dense_stand_in(root), copy.deepcopy(root.config)
    dense.all_tied_weights_keys = dense.get_expanded_tied_weights_keys(all_submodels=True)
    for module in () if initialise else dense.modules():
        setattr(module, INITIALISED, True)

    def build(_: type, *args: Any, **for_the_model: Any) -> Any:
        _refuse_settings(for_the_model)
        return dense

    _refuse_settings(keywords.keys() & _SETTINGS)
    keywords = keywords | dict(config=config, dtype=root.dtype)
    folder = Path(source, hub.get("subfolder", ""))
    if os.path.exists(source) and not any((folder / name).exists() for name in _CONFIGS):  # bare weights
        keywords.setdefault("generation_config", getattr(root, "generation_config", None))
    if os.path.isfile(source):
        source, keywords["state_dict"] = None, read_tensors([source])
    elif not os.path.exists(source) or (folder / "config.json").exists():
        # These two describe the files, whichever config the model was built from.
        described = PreTrainedConfig.get_config_dict(source, **hub)[0]
        vars(config).update({name: described.get(name) for name in ("transformers_weights", "quantization_config")})
    kind = dense_class(root)
    with _EmptyIsNan():
        return read_model(source, type(kind.__name__, (kind,), {"__new__": build}), None, **keywords)


def _refuse_settings(names: Collection[str]) -> None:
    if names:
        raise TypeError(f"{sorted(names)} cannot change a model that is already built: call tp_triton.from_pretrained")


def _read_by_name(saved: dict[str, Tensor], source: Any, keywords: dict[str, Any]) -> tuple[dict[str, Tensor], Any]:
    """For a model that transformers knows nothing of."""
    hub = hub_keywords(keywords)
    if unused := sorted(name for name in keywords.keys() - {*hub, "output_loading_info"} if keywords[name] is not None):
        raise TypeError(f"load_pretrained supports {unused} only for a Hugging Face model")
    stored = read_tensors(find_files(source, **hub))
    if unexpected := stored.keys() - saved.keys() - set(map(base_name, saved)):
        warnings.warn(f"the model has no place for these tensors of {source}: {sorted(unexpected)}", stacklevel=3)
    return stored, dict(missing_keys=set(), unexpected_keys=unexpected, mismatched_keys=set(), error_msgs=[])


def _adapter_outline(model: nn.Module, adapter: str) -> tuple[set[str], dict[str, float]]:
    layers = {own_name(name): module for name, module in model.named_modules() if compat.is_lora(module)}
    scales = {name: layer.scaling[adapter] for name, layer in layers.items() if adapter in layer.scaling}
    return {own_name(name) for name in tensors_of(model) if adapter_of(name) == adapter}, scales


def _require_same_adapter(root: nn.Module, dense: nn.Module, source: Any) -> None:
    """transformers adds the adapter that a folder holds. A sharded model can take it only if it has those layers."""
    for adapter in getattr(dense, "peft_config", ()):
        if _adapter_outline(root, adapter) != _adapter_outline(dense, adapter):
            raise ValueError(
                f"{source} holds an adapter that the model lacks, or has with other settings: "
                "call tp_triton.from_pretrained(source, mesh), or the model's load_adapter"
            )


def _matched(root: Any, saved: dict[str, Tensor], stored: dict[str, Tensor], source: Any) -> dict[str, Tensor]:
    """The values by the model's names. A tensor that is left out keeps its own."""
    of_base = {base_name(name): value for name, value in stored.items() if not adapter_of(name)}
    values: dict[str, Tensor] = {}
    missing: dict[int, str] = {}
    for name, tensor in saved.items():
        value, adapter = stored.get(own_name(name)), adapter_of(name)
        if value is None and adapter and re.search(r"\.(lora_(embedding|magnitude)|trainable_tokens)_", name):
            if tensor.is_meta or local(tensor).isnan().any():
                raise ValueError(f"{name} cannot be initialised on the meta device: add the adapter after loading")
            continue
        if value is None and adapter and ".lora_" in name:
            if name not in values:
                values |= _new_factors(root, name.rpartition(".lora_")[0], adapter)
            continue
        if value is None and adapter and _was_saved(root.peft_config[adapter]) and not tensor.is_meta:
            continue  # the adapter's own trained copy of a module
        value = of_base.get(base_name(name)) if value is None else value
        is_unset = is_pretrained(root) and value is not None and not is_stored(value) and value.isnan().any()
        if value is None or (is_unset and tensor.is_meta):
            missing[id(tensor)] = name
        elif not is_unset:
            values[name] = value
    for name in values:  # Of a tied tensor's names, one is enough.
        missing.pop(id(saved[name]), None)
    if names := list(missing.values()):
        raise ValueError(
            f"{source} lacks {len(names)} of the model's tensors, such as {names[:4]}, and nothing says how to "
            "initialise them: add them to the checkpoint, or to the model after loading"
        )
    return values


def _was_saved(config: Any) -> bool:
    """Whether peft read this config from an adapter's folder. It leaves these marks then."""
    return bool(config.inference_mode or config.auto_mapping) or hasattr(config, "_peft_version_missing")


def _new_factors(root: Any, path: str, adapter: str) -> dict[str, Tensor]:
    """What peft starts a layer's adapter as, if it has no values: it is on the meta device, or NaN from `to_empty`."""
    layer, config = root.get_submodule(path), root.peft_config[adapter]
    weights = (layer.lora_A[adapter].weight, layer.lora_B[adapter].weight)
    if not any(weight.is_meta or local(weight).isnan().any() for weight in weights):
        return {}
    if _was_saved(config):
        raise ValueError(
            f"{path} has a trained adapter, whose values peft dropped on the meta device: "
            "call tp_triton.from_pretrained(source, mesh, adapter=...)"
        )
    if (start := config.init_lora_weights) not in (True, False, "gaussian"):
        raise ValueError(f"init_lora_weights={start!r} is not supported on the meta device: adapt the loaded model")
    dense, factors = object.__new__(dense_class(layer)), {}
    for side in ("lora_A", "lora_B"):
        factors[side] = dense_stand_in(getattr(layer, side)[adapter]).to_empty(device="cpu")
        factors[side].reset_parameters()
    vars(dense).update(vars(layer), _modules=layer._modules | {side: {adapter: factors[side]} for side in factors})
    dense.reset_lora_parameters(adapter, start)
    return {
        name: value
        for side, factor in factors.items()
        for name, value in factor.named_parameters(f"{path}.{side}.{adapter}")
    }


def _computed_buffers(model: Any, saved: set[int], device: str) -> list[tuple[nn.Module, str, Tensor]]:
    """Buffers that no checkpoint holds, such as rotary frequencies. transformers computes them."""
    found, around = [], pretrained_around(model)
    for path, module in model.named_modules():
        own = module.named_buffers(recurse=False)
        empty = [name for name, b in own if (b.is_meta or hasattr(b, UNSET)) and id(b) not in saved]
        outer = path
        while empty and around[outer]:  # Falcon-H1's model computes the buffers of its layers' mixers
            inner = path.removeprefix(outer).lstrip(".")
            values = computed_buffers(around[outer], model.get_submodule(outer), empty, device, inner)
            found += [(module, name, value) for name, value in values.items()]
            empty = [name for name in empty if name not in values]
            if not outer:
                break
            outer = outer.rpartition(".")[0]
        if unknown := [name for name in empty if getattr(module, name).is_meta]:
            raise ValueError(
                f"the buffer {path}.{unknown[0]} is on the meta device, and not in a checkpoint: set it first"
            )
    return found
