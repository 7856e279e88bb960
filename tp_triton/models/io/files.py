"""Where each tensor of a safetensors checkpoint is. No other format is read, since the others are pickles."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"


class Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        """A mapping for each tensor, so that the pages which were read leave with it."""
        from safetensors import safe_open

        with safe_open(self.file, "pt") as file:
            return file.get_tensor(self.key)


def locate_checkpoint(source: str | os.PathLike[str]) -> Path:
    """A local file or folder. A hub name is downloaded, or found in the hub's cache."""
    path = Path(source)
    if not path.exists():
        if not isinstance(source, str) or source.startswith(("/", ".", "~")) or path.suffix == ".safetensors":
            raise FileNotFoundError(f"there is no file or folder {source}")
        from huggingface_hub import snapshot_download

        wanted = [WEIGHTS, INDEX, "model-*.safetensors", GENERATION_CONFIG]
        path = Path(snapshot_download(source, allow_patterns=wanted))
    return path


def read_index(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    if path.is_file() or (path / WEIGHTS).exists():
        files = {path if path.is_file() else path / WEIGHTS}
    elif (path / INDEX).exists():
        try:
            files = {path / name for name in json.loads((path / INDEX).read_bytes())["weight_map"].values()}
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path / INDEX} is not an index of safetensors files: {error!r}") from error
    else:
        raise FileNotFoundError(f"{path} has neither {WEIGHTS} nor {INDEX}, and no other format is read")
    index = {}
    for name in sorted(files):
        try:
            with safe_open(name, "pt") as file:
                for key in file.keys():  # noqa: SIM118, since it is no dict
                    view = file.get_slice(key)
                    if key.endswith("weight") and view.get_dtype() not in ("F64", "F32", "F16", "BF16"):
                        raise ValueError(f"{key} in {name} is {view.get_dtype()}: quantized weights cannot be loaded")
                    index[key] = Stored(name, key, tuple(view.get_shape()))
        except SafetensorError as error:
            raise ValueError(f"{name} is not a whole safetensors file: {error}") from error
    return index
