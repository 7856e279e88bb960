"""A sharded model out to an ordinary Hugging Face checkpoint."""

import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tp_triton.comm.agreement import failing_together
from tp_triton.comm.groups import meet
from tp_triton.models import compat
from tp_triton.models.compat import is_pretrained
from tp_triton.models.io import shards
from tp_triton.models.io.commit import commit
from tp_triton.models.io.config import on_meta
from tp_triton.models.io.conversion import with_dense_shapes
from tp_triton.models.io.stand_in import adapter_of, base_name, dense_class
from tp_triton.models.model import Pretrained, SavedTogether
from tp_triton.models.roles import role_of
from tp_triton.nn.state import dense_shape, splits_by_id, state_entries, to_dense, widest_mesh

_ONE_FILE = 2**62  # bytes


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB") -> None:
    """Writes what the dense model's `save_pretrained` would; for a peft model, its adapters. A collective.

    The first rank of the mesh writes, and holds one file's weights in host memory at a time. If it fails, every rank
    raises OSError, and a checkpoint that was in `folder` is still whole. A kill may leave a folder that does not load,
    but never a mix of two checkpoints.

    Args:
        model: A Hugging Face or peft model that `parallelize` has sharded.
        folder: Where to write. It is made if need be, and other files there are left alone.
        max_shard_size: The most that one file of weights holds, in bytes or as a string such as "500MB".
    """
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    _check(model, max_shard_size)
    meet(widest_mesh(model), "tp.save_pretrained()")
    state = _DenseState(model)
    mesh, target = widest_mesh(model), Path(folder)
    writes = mesh is None or not any(mesh.get_coordinate() or ())
    # The model inside peft's wrapper has a `peft_config` too, but transformers saves all its weights.
    adapted = not is_pretrained(model) or getattr(model, "_hf_peft_config_loaded", False)
    files = {} if adapted else shards.plan_files(model, state.outline, max_shard_size)

    def on_first_rank(step: Callable[..., Any], *arguments: Any) -> Any:
        with failing_together(mesh, f"save to {folder}", OSError):
            try:
                return step(*arguments) if writes else None
            except Exception:
                cleanup.close()  # before any rank hears of it
                raise

    with ExitStack() as cleanup:
        staged = on_first_rank(_stage, target, cleanup)
        if len(files) > 1:
            on_first_rank(_save_as_dense, model, {}, staged)  # only the configs
            index = shards.Index(model, state.outline, staged)
            for file, names in files.items():
                on_first_rank(index.add, file, state.gather(set(names), writes))
            on_first_rank(index.write)
        else:
            wanted = _adapter_needs(model) if adapted else state.outline
            on_first_rank(_save_as_dense, model, state.gather(wanted, writes), staged)
        on_first_rank(_publish, staged, target, cleanup)


def _check(model: nn.Module, max_shard_size: Any) -> None:
    if not (isinstance(model, nn.Module) and role_of(model, SavedTogether)):
        raise TypeError(
            f"{type(model).__name__} is not a Hugging Face model that parallelize has sharded: "
            "for a model of your own, save full_state_dict(model)"
        )
    if not isinstance(max_shard_size, str) and (type(max_shard_size) is not int or max_shard_size < 1):
        raise ValueError(f"max_shard_size must be a number of bytes or a string such as '5GB', not {max_shard_size!r}")
    parameters = dict(model.named_parameters())
    if lost := _lost_parameters(model):
        raise ValueError(
            f"the model has lost {len(lost)} parameters that its config describes, such as {lost[0]}: correct the "
            "config, or save a pipeline's stage with torch.distributed.checkpoint"
        )
    if empty := [name for name, parameter in parameters.items() if parameter.is_meta]:
        raise ValueError(f"{empty[0]} is on the meta device: there are no weights to save")


def _lost_parameters(model: Any) -> list[str]:
    """Those that it had when it was sharded, and that loading would look for. Adapters and layers may come off."""
    root = compat.unwrapped(model)
    had = role.parameters if (role := role_of(root, Pretrained)) else []
    lost = {base_name(name) for name in had if not adapter_of(name)}
    lost -= {base_name(name) for name, _ in root.named_parameters(remove_duplicate=False)}
    if lost:
        lost &= on_meta(copy.deepcopy(root.config), torch.float32, dense_class(root)).state_dict().keys()
    return sorted(lost)


class _DenseState:
    """The dense model's state dict, of which only a part at a time has values."""

    def __init__(self, model: nn.Module) -> None:
        self.entries, self.splits = state_entries(model), splits_by_id(model)
        self.outline: dict[str, Tensor] = {}  # all of it, on the meta device
        self.places = {name: place for place, (names, _) in enumerate(self.entries) for name in names}
        for names, value in self.entries:
            blank = torch.empty(dense_shape(value, self.splits.get(id(value))), dtype=value.dtype, device="meta")
            self.outline |= dict.fromkeys(names, blank)

    def gather(self, wanted: Collection[str], keep: bool) -> dict[str, Tensor]:
        """A collective. The ranks that `keep` the tensors get them in host memory."""
        state: dict[str, Tensor] = {}
        for place in sorted({self.places[name] for name in wanted}):
            names, value = self.entries[place]
            whole = to_dense(value, self.splits.get(id(value)))
            if keep:
                state |= dict.fromkeys([name for name in names if name in wanted], whole.cpu())
        return state


def _adapter_needs(model: Any) -> set[str]:
    """All but the large frozen weights. peft picks from these, and adds the embeddings if they were resized."""
    ends = [layer for layer in (model.get_input_embeddings(), model.get_output_embeddings()) if layer is not None]
    kept = {id(parameter) for layer in ends for parameter in layer.parameters()}
    return {
        name
        for name, value in model.state_dict(keep_vars=True).items()
        if id(value) in kept or value.dim() < 2 or any(part in name for part in ("lora_", "modules_to_save", "bias"))
    }


def _stage(folder: Path, cleanup: ExitStack) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    staged = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".saving-", dir=folder)))
    for card in folder.glob("README.md"):  # peft adds to a model card, and would otherwise start a new one
        shutil.copyfile(card, staged / card.name)
    return staged


def _save_as_dense(model: Any, state: dict[str, Tensor], staged: Path) -> None:
    dense = with_dense_shapes(model)  # whose own save_pretrained runs, on any global rank
    vars(dense).update(tp_sharding=None, should_save_on_this_rank=lambda main: True)
    if is_pretrained(model):
        dense.config = copy.deepcopy(model.config)  # saving writes the dtype and the class into it
    dense.save_pretrained(str(staged), state_dict=state, max_shard_size=_ONE_FILE)


def _publish(staged: Path, folder: Path, cleanup: ExitStack) -> None:
    for path in (staged, *filter(Path.is_dir, staged.iterdir())):  # each further adapter has a folder
        commit(path, folder / path.relative_to(staged))
    cleanup.close()  # before any rank returns
