"""Where each tensor of a safetensors checkpoint is. No other format is read, since the others are pickles."""

import json
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_BYTES_A_MAPPING = 2**23


class Stored(NamedTuple):
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None if it is not floating-point
    convert: Any = None  # for one that is made of others in the checkpoint: a function of a `Reader`


class Reader:
    """Maps one file at a time. The pages that were read leave with a mapping, so it is renewed every few MB.

    One for each tensor would parse the file's list of tensors each time, which is quadratic in their number.
    """

    def __init__(self) -> None:
        self.path: Path | None = None
        self.file: Any = None
        self.nbytes = 0

    def read(self, stored: Stored) -> Tensor:
        from safetensors import safe_open

        if stored.convert is not None:
            return stored.convert(self)
        if stored.file != self.path or self.nbytes > _BYTES_A_MAPPING:
            self.path, self.file, self.nbytes = stored.file, safe_open(stored.file, "pt"), 0
        tensor = self.file.get_tensor(stored.key)
        self.nbytes += tensor.nbytes
        return tensor


def locate_checkpoint(
    source: str | os.PathLike[str], weights: Sequence[str] = (WEIGHTS, INDEX), config: str = GENERATION_CONFIG
) -> Path:
    """A local file or folder. Of a hub name, the first of `weights` that exists is downloaded, and `config`."""
    path = Path(source)
    if not path.exists():
        if not isinstance(source, str) or source.startswith(("/", ".", "~")) or path.suffix == ".safetensors":
            raise FileNotFoundError(f"there is no file or folder {source}")
        return _download(source, weights, config)
    return path


def _download(name: str, weights: Sequence[str], config: str) -> Path:
    """By the files' names, as transformers does. A listing of the repository is another request that mirrors lack."""
    from transformers.utils import cached_file

    fetch = partial(cached_file, name, _raise_exceptions_for_missing_entries=False)
    if (found := next(filter(None, map(fetch, weights)), None)) is None:
        raise FileNotFoundError(f"{name} has no {' or '.join(weights)}, and no other format is read")
    folder = Path(found).parent  # which is named after its commit
    for file in (config, *(_shards(folder) if found.endswith(INDEX) else ())):
        fetch(file, revision=folder.name)
    return folder


def _shards(folder: Path) -> set[str]:
    try:
        return set(map(os.fspath, json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder / INDEX} is not an index of safetensors files: {error!r}") from error


def read_index(path: Path) -> dict[str, Stored]:
    from safetensors import SafetensorError, safe_open

    if path.is_file() or (path / WEIGHTS).exists():
        files = {path if path.is_file() else path / WEIGHTS}
    elif (path / INDEX).exists():
        files = {path / name for name in _shards(path)}
    else:
        raise FileNotFoundError(f"{path} has neither {WEIGHTS} nor {INDEX}, and no other format is read")
    index = {}
    for name in sorted(files):
        try:
            with safe_open(name, "pt") as file:
                for key in file.keys():  # noqa: SIM118, since it is no dict
                    view = file.get_slice(key)
                    if key.endswith("weight") and view.get_dtype() not in _FLOATS:
                        raise ValueError(f"{key} in {name} is {view.get_dtype()}: quantized weights cannot be loaded")
                    index[key] = Stored(name, key, tuple(view.get_shape()), _FLOATS.get(view.get_dtype()))
        except SafetensorError as error:
            raise ValueError(f"{name} is not a whole safetensors file: {error}") from error
    return index
