"""Puts a checkpoint's files in place of a folder's, so that no loader ever pairs one's config with the other's weights.

Several renames cannot be one step. Between the first and the last, the config is a note that no loader can parse.
Taking the config or the weights away would not do: transformers falls back on a default config, and on older formats.
"""

import errno
import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_OF_MODEL = re.compile(r"model(\..+?)?(?:-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index(\..+)?\.json")
_CONFIGS = ("config.json", "adapter_config.json")
_LOCK = ".saving-lock"
_NOTE = """A save into this folder was interrupted, so it holds no checkpoint now. Saving again repairs it.
The checkpoint from before had these files: {names}
Those that are not in {previous} are still here. Move them there, and load that folder.
"""


def commit(staged: Path, folder: Path) -> None:
    """Moves the files that lie directly in `staged`. Both folders are on one file system."""
    folder.mkdir(exist_ok=True)
    names = sorted((path.name for path in staged.iterdir() if path.is_file()), key=_arrival)
    for name in names:
        _sync(staged / name)
    with _locked(folder / _LOCK):  # replicas of a model may all be saving here
        variants = {_variant_of(name) for name in names} - {None}
        weights = [name for name in os.listdir(folder) if _variant_of(name) in variants]
        weights.sort(key=lambda name: ("-of-" in name, name))  # those that a loader looks for come first
        changed = [name for name in names if _is_weights(name) or not _same(staged / name, folder / name)]
        if set(weights) - set(names) or len(changed) > 1:
            _exchange(staged, folder, names, weights)
        elif changed:
            os.replace(staged / changed[0], folder / changed[0])
            _sync(folder)


def _exchange(staged: Path, folder: Path, names: list[str], weights: list[str]) -> None:
    """The old weights are the first to leave and the new ones the last to come, for loaders that read no config."""
    (config,) = set(names).intersection(_CONFIGS)
    old = [name for name in dict.fromkeys((*weights, *reversed(names))) if os.path.lexists(folder / name)]
    previous, note = Path(tempfile.mkdtemp(prefix=".previous-", dir=folder)), staged / "note"
    moves = [(folder / name, previous / name) for name in old if name != config]
    moves += [(staged / name, folder / name) for name in names if name != config]
    noted = False
    try:
        if config in old:
            shutil.copy(folder / config, previous)
            _sync(previous / config)
        note.write_text(_NOTE.format(names=", ".join(old) or "none", previous=previous.name), encoding="utf-8")
        _sync(note)
        noted = True
        for step in ([(note, folder / config)], moves, [(staged / config, folder / config)]):
            for source, target in step:
                os.replace(source, target)
            _sync(folder)
    except BaseException:
        # Ctrl-C can come between any two lines, so the files say how far it got. If this raises too, `previous` stays.
        if noted and not note.exists() and (staged / config).exists():
            for source, target in reversed(moves):
                if not os.path.lexists(source):
                    os.replace(target, source)
            if config in old:
                os.replace(previous / config, folder / config)
            else:
                (folder / config).unlink()
        shutil.rmtree(previous)
        raise
    shutil.rmtree(previous)


def _variant_of(name: str) -> str | None:
    """Such as ".fp16", or an empty string, for a model's file of weights or its index. None for any other file."""
    return (found[1] or found[2] or "") if (found := _OF_MODEL.fullmatch(name)) else None


def _is_weights(name: str) -> bool:
    return name.endswith(".safetensors")


def _arrival(name: str) -> tuple[bool, bool]:
    """An index comes after the files that it lists."""
    return name.startswith("model.safetensors.index"), _is_weights(name)


def _same(new: Path, old: Path) -> bool:
    return old.is_file() and old.read_bytes() == new.read_bytes()


def _sync(path: Path) -> None:
    """A file or a folder."""
    with _opened(path, os.O_RDONLY) as handle:
        os.fsync(handle)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """NFS shows other hosts a lock only on a file that is open for writing. The file is there while it is locked."""
    while True:
        with _opened(path, os.O_RDWR | os.O_CREAT) as handle:
            fcntl.flock(handle, fcntl.LOCK_EX)
            if _is_at(handle, path):  # or the one before us has deleted it, and another may hold a new one
                try:
                    yield
                finally:
                    path.unlink()
                return


def _is_at(handle: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(handle), path.stat())
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ESTALE):
            raise
        return False


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    handle = os.open(path, flags, 0o666)
    try:
        yield handle
    finally:
        os.close(handle)
