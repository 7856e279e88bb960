"""The tensors of safetensors files. No other format is read, since the others are pickles."""

import math
import os
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tp_triton.models.io.deferred import deferred, values_of

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_BYTES_A_MAPPING = 2**23


class _Reader:
    """Maps one file at a time. The pages that were read leave with a mapping, so it is renewed every few MB.

    One for each tensor would parse the file's list of tensors each time, which is quadratic in their number.
    """

    def __init__(self) -> None:
        self.path: str | None = None
        self.file: Any = None
        self.nbytes = 0

    def read(self, path: str, version: tuple[int, int], key: str) -> Tensor:
        from safetensors import safe_open

        if path != self.path or self.nbytes > _BYTES_A_MAPPING:
            file = safe_open(path, "pt")
            if _version(path) != version:
                raise OSError(f"{path} was replaced while it was being loaded: load it again")
            self.path, self.file, self.nbytes = path, file, 0
        tensor = self.file.get_tensor(key)
        self.nbytes += tensor.nbytes
        return tensor


def _version(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def pickle_refusal(what: Any) -> OSError:
    return OSError(
        f"{what} is not in the safetensors format, and a pickle is never opened, since it can run code. If you trust "
        "it, load it with transformers or peft, and write it again with save_pretrained."
    )


def require_safetensors(paths: Iterable[str | os.PathLike[str]]) -> None:
    for path in paths:
        if not os.fspath(path).endswith(".safetensors"):
            raise pickle_refusal(path)


def read_tensors(paths: list[Any], reader: _Reader | None = None) -> dict[str, Tensor]:
    """Only the files' lists of tensors are read now, and those few tensors that are not floating-point."""
    from safetensors import SafetensorError, safe_open

    require_safetensors(paths)
    reader, tensors = reader or _Reader(), {}
    for path in map(os.fspath, paths):
        version = _version(path)
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118, since it is no dict
                    view = file.get_slice(key)
                    if dtype := _FLOATS.get(view.get_dtype()):
                        tensors[key] = deferred(view.get_shape(), dtype, partial(reader.read, path, version, key))
                    elif key.endswith("weight"):
                        raise ValueError(f"{key} in {path} is {view.get_dtype()}: quantized weights cannot be loaded")
                    else:
                        tensors[key] = file.get_tensor(key).clone()
        except SafetensorError as error:
            raise ValueError(
                f"{path} is not a complete safetensors file ({error}): copy or download it again. A clone that was "
                "made without Git LFS has only a pointer in its place."
            ) from error
    return tensors


def read_pieces(folder: str) -> dict[str, Tensor]:
    """The tensors of a distributed checkpoint, which has a file for each rank's pieces of them."""
    from torch.distributed.checkpoint import HuggingFaceStorageReader

    metadata: Any = HuggingFaceStorageReader(os.fspath(folder)).read_metadata()
    reader, paths = _Reader(), {place.relative_path for place in metadata.storage_data.values()}
    files = {path: read_tensors([path], reader) for path in paths}
    pieces: dict[str, list[tuple[torch.Size, Tensor]]] = {}
    for index, place in metadata.storage_data.items():
        pieces.setdefault(index.fqn, []).append((index.offset, files[place.relative_path][index.fqn]))
    tensors = {}
    for name, whole in metadata.state_dict_metadata.items():
        if sum(piece.numel() for _, piece in pieces[name]) != math.prod(whole.size):
            raise ValueError(f"the pieces of {name} in {folder} do not fit together: it needs one file of each rank")
        tensors[name] = deferred(whole.size, whole.properties.dtype, partial(_joined, whole.size, pieces[name]))
    return tensors


def _joined(shape: torch.Size, pieces: list[tuple[torch.Size, Tensor]]) -> Tensor:
    whole = torch.empty(shape, dtype=pieces[0][1].dtype, device="cpu")
    for offset, piece in pieces:
        whole[tuple(slice(start, start + size) for start, size in zip(offset, piece.shape))] = values_of(piece)
    return whole
