"""A Hugging Face checkpoint's config, and the model that it describes. A checkpoint's own code is never run unasked."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from tp_triton.models.compat import import_transformers


def require_source(source: str | os.PathLike[str]) -> None:
    """A path that does not exist would be taken for a hub name, and the error would be about its spelling."""
    name = os.fspath(source)
    is_path = not isinstance(source, str) or name.startswith(("/", ".", "~")) or name.endswith(".safetensors")
    if is_path and not os.path.exists(name):
        raise FileNotFoundError(f"there is no {'file' if name.endswith('.safetensors') else 'folder'} {name}")


def unreadable_json(folder: str | os.PathLike[str], names: Iterable[str]) -> str | None:
    """What is wrong with the first of these files that is there, and that the libraries cannot parse."""
    for path in filter(Path.is_file, (Path(folder, name) for name in names)):
        try:
            json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            return f"{path} is not a valid JSON file in UTF-8 with no byte-order mark: {error}"
    return None


def read_config(source: str | os.PathLike[str], trust_remote_code: bool = False, **hub: Any) -> Any:
    """From a hub name or a folder."""
    transformers, name = import_transformers(), os.fspath(source)
    require_source(source)
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, hub.get("subfolder", ""), "config.json")):
        adapter = os.path.isfile(os.path.join(name, "adapter_config.json"))
        hint = ". It holds an adapter: name its base model" if adapter else ""
        raise FileNotFoundError(f"the folder {name} has no config.json{hint}")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **hub)
    except Exception as error:  # the kinds that transformers raises for a bad field share no narrower base
        cause = f" ({error.__context__})" if isinstance(error.__context__, ValueError) else ""
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"cannot read the config of {name}: {error}{cause}") from error


def class_of(config: Any, trust_remote_code: bool = False) -> Any:
    """The auto class for the first of the config's `architectures`, or that class itself if it has none.

    The class by itself may read the folder otherwise: Ministral's config names Mistral's, which knows no `layer_types`.
    """
    transformers = import_transformers()
    if not config.architectures:
        return transformers.AutoModel
    name = config.architectures[0]
    if trust_remote_code:
        for auto, reference in getattr(config, "auto_map", {}).items():
            if auto.startswith("AutoModel") and hasattr(transformers, auto) and reference.endswith(f".{name}"):
                return getattr(transformers, auto)
    kind: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise ValueError(f"the config names the class {name}, which transformers does not have: pass model_class")
    autos = vars(transformers.models.auto.modeling_auto)
    # The class for pretraining lists some types' language models, and other types' models with several heads.
    for auto in sorted((key for key in autos if key.startswith("AutoModel")), key=lambda key: "PreTraining" in key):
        names = autos[auto]._model_mapping._model_mapping  # by the type of model
        if config.model_type in names:
            listed = [names[config.model_type]] if kind.config_class is type(config) else names.values()
            if name in listed:
                return autos[auto]
    return kind


def on_meta(config: Any, dtype: torch.dtype, model_class: Any = None) -> Any:
    kind = model_class or class_of(config)
    with torch.device("meta"):
        return (getattr(kind, "_from_config", None) or kind.from_config)(config, dtype=dtype)
