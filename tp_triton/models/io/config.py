"""A Hugging Face checkpoint's config, and the model that it describes. A checkpoint's own code is never run."""

import os
from typing import Any

import torch

from tp_triton.models.families import import_transformers


def read_config(source: str | os.PathLike[str]) -> Any:
    """From a hub name or a folder."""
    transformers, name = import_transformers(), os.fspath(source)
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        hint = ". It holds an adapter: name the base model, and pass the folder as adapter="
        adapter = os.path.isfile(os.path.join(name, "adapter_config.json"))
        raise FileNotFoundError(f"the folder {name} has no config.json{hint * adapter}")
    if not os.path.exists(name) and (name.startswith(("/", ".", "~")) or not isinstance(source, str)):
        raise FileNotFoundError(f"there is no folder {name}")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the kinds that transformers raises for a bad field share no narrower base
        cause = f" ({error.__context__})" if isinstance(error.__context__, ValueError) else ""
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"cannot read the config of {name}: {error}{cause}") from error


def class_of(config: Any) -> Any:
    """The first of the config's `architectures`, or the model without a head if it lists none."""
    transformers = import_transformers()
    if not config.architectures:
        return transformers.MODEL_MAPPING[type(config)]
    if not hasattr(transformers, name := config.architectures[0]):
        raise ValueError(f"the config names the class {name}, which transformers does not have: pass model_class")
    return getattr(transformers, name)


def _takes(kind: Any, config: Any) -> bool:
    """Some types have a config of their own and another type's classes, as EXAONE has Llama's."""
    base = import_transformers().MODEL_MAPPING.get(type(config), None)
    return isinstance(config, kind.config_class) or getattr(base, "config_class", None) is kind.config_class


def on_meta(config: Any, dtype: torch.dtype, model_class: Any = None) -> Any:
    """`model_class` may be an auto class."""
    kind = class_of(config) if model_class is None else model_class
    build = getattr(kind, "_from_config", None) or getattr(kind, "from_config", None)
    if not isinstance(kind, type) or build is None:
        raise TypeError(f"model_class must be a class of transformers, such as AutoModelForCausalLM, not {kind!r}")
    if hasattr(kind, "config_class") and not _takes(kind, config):
        raise ValueError(f"{kind.__name__} cannot be built from the config of a {config.model_type} model")
    with torch.device("meta"):
        model = build(config, dtype=dtype)
    if wide := model._get_dtype_plan(dtype):  # what transformers loads in fp32, such as a router's bias
        from transformers.core_model_loading import build_glob_alternation

        pattern = build_glob_alternation(list(wide))[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if pattern.search(name) and tensor.is_floating_point():
                tensor.data = tensor.data.float()
    return model
