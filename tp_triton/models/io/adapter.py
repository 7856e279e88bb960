"""A trained peft adapter's files, for a model that is still on the meta device."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tp_triton.models.io.files import Stored, locate_checkpoint, read_index

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # the other ways to start also change its weights
_IN_MODEL_ONLY = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")


class Adapter(NamedTuple):
    folder: Path
    config: Any
    stored: dict[str, Stored]

    def wrap(self, model: Any) -> Any:
        """With the adapter's layers, which have no values yet."""
        from peft import get_peft_model

        with torch.device("meta"):
            return get_peft_model(model, self.config)

    def by_model_name(self, names: Iterable[str]) -> dict[str, Stored]:
        """`names` are those inside peft's wrapper. Raises unless the file and the adapter's layers match exactly."""
        keys = {name: f"base_model.model.{_IN_MODEL_ONLY.sub('', name)}" for name in names}
        lacking = [key for name, key in keys.items() if _IN_MODEL_ONLY.search(name) and key not in self.stored]
        if extra := sorted(set(self.stored) - set(keys.values())):
            raise ValueError(f"the adapter {self.folder} has tensors that the model has no place for: {extra[:4]}")
        if lacking:
            raise ValueError(f"the adapter {self.folder} lacks {len(lacking)} tensors, such as {lacking[:4]}")
        return {name: self.stored[key] for name, key in keys.items() if key in self.stored}


def read_adapter(source: str | os.PathLike[str]) -> Adapter:
    """From a hub name or a folder."""
    try:
        from peft import PeftConfig
    except ImportError as error:
        raise ValueError("an adapter needs peft: pip install peft") from error
    folder = locate_checkpoint(source, (_WEIGHTS,), _CONFIG)
    for name in (_CONFIG, _WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"the adapter {source} has no {name}")
    try:
        config = PeftConfig.from_pretrained(str(folder))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(f"cannot read {folder / _CONFIG}: {error}") from error
    if config.peft_type != "LORA":
        raise ValueError(f"the adapter {source} is a {type(config).__name__}: only LoRA can be sharded")
    if config.init_lora_weights not in _KEEP_THE_BASE:
        raise ValueError(
            f"the adapter {source} started by init_lora_weights={config.init_lora_weights!r}, which also changes the "
            "base model's weights: have peft convert it to a plain LoRA as it saves it"
        )
    config.inference_mode = False
    return Adapter(folder, config, read_index(folder / _WEIGHTS))
