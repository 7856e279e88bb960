"""A sharded model out to an ordinary Hugging Face checkpoint, in a folder or on the hub."""

import copy
import inspect
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm.agreement import exchange_over, failing_together
from tp_triton.comm.groups import meet
from tp_triton.comm.meeting import await_others
from tp_triton.models import compat
from tp_triton.models.compat import is_pretrained
from tp_triton.models.io import shards
from tp_triton.models.io.commit import commit
from tp_triton.models.io.config import on_meta
from tp_triton.models.io.conversion import with_dense_shapes
from tp_triton.models.io.dense_state import DenseState
from tp_triton.models.io.stand_in import adapter_of, base_name, dense_class
from tp_triton.models.model import Pretrained
from tp_triton.models.roles import Role, overrides, role_of
from tp_triton.models.surgery import Surgery

_REFUSED = {
    "distributed_checkpoint": "for files that each rank writes by itself, use torch.distributed.checkpoint",
    "path_initial_model_for_weight_conversion": "save the adapter, and convert it in a model on one process",
}
_OF_THE_HUB = ("commit_message", "create_pr", "private", "token")


def save_pretrained(model: nn.Module, folder: str | os.PathLike[str], *, max_shard_size: int | str = "5GB") -> None:
    """Writes what the dense model's `save_pretrained` would; for a peft model, its adapters. A collective.

    The model's own `save_pretrained` does the same, with transformers' or peft's arguments. The first rank of the mesh
    writes, and holds about one weight in host memory at a time. If it fails, every rank raises OSError, and a
    checkpoint that was in `folder` is still intact. A kill may leave a folder that does not load, but never a mix of
    two checkpoints.

    Args:
        model: A Hugging Face or peft model that `parallelize` has sharded.
        folder: Where to write. It is made if need be, and other files there are left alone.
        max_shard_size: The most that one file of weights holds, in bytes or as a string such as "500MB".
    """
    model = getattr(model, "_orig_mod", model)  # inside torch.compile's wrapper
    if not (isinstance(model, nn.Module) and role_of(model, Saves)):
        raise TypeError(
            f"{type(model).__name__} is not a Hugging Face model that parallelize has sharded: "
            "for a model of your own, save full_state_dict(model)"
        )
    _check(model, max_shard_size)
    state = DenseState(model)
    meet(state.mesh, "tp.save_pretrained()")
    _save(model, state, Path(folder), dict(max_shard_size=max_shard_size))


def apply(surgery: Surgery) -> None:
    for name, module in surgery.model.named_modules():
        if is_pretrained(module) or compat.unwrapped(module) is not module:
            surgery.add(name, Saves(), may_be_patched=True)


class Saves(Role):
    """On a Hugging Face or peft model, whose own code would write shards. Every rank calls these methods."""

    @overrides("save_pretrained")
    def save(self, model: Any, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        options = _named(dense, args, kwargs)
        folder, is_main = Path(options.pop("save_directory")), options.pop("is_main_process", True)
        for name, remedy in _REFUSED.items():
            if options.get(name):
                raise ValueError(f"save_pretrained of a sharded model does not support {name}: {remedy}")
        if not (is_pretrained(model) or options.get("safe_serialization", True)):
            raise ValueError("a sharded model's adapter is saved only as safetensors: leave safe_serialization out")
        _check(model, options.setdefault("max_shard_size", "50GB"))
        state = DenseState(model, options.pop("state_dict", None))
        _meet(state.mesh, "save_pretrained")
        # A script may say which process writes. Ranks that were given no gathered weights have nothing to write.
        if not any(exchange_over(_groups(state.mesh), bool(is_main and state.outline), "save_pretrained")):
            return
        pushes = is_pretrained(model) and options.pop("push_to_hub", False)
        of_hub = {name: options.pop(name) for name in _OF_THE_HUB if name in options}
        repository = options.pop("repo_id", folder.name)
        files = _save(model, state, folder, options)
        if pushes:
            _upload(model, state.mesh, folder, files, dict(repo_id=repository, **of_hub))

    @overrides("push_to_hub")
    def push(self, model: Any, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Only the rank that uploads gets the commit's description."""
        from huggingface_hub import HfApi

        options = _named(dense, args, kwargs)
        _check(model, size := options.get("max_shard_size") or "50GB")
        state = DenseState(model)
        _meet(state.mesh, "push_to_hub")
        with failing_together(state.mesh, f"upload to {options['repo_id']}"):  # as with no token, before a long save
            if _writes(state.mesh):
                access = {name: options.get(name) for name in ("private", "token")}
                HfApi().create_repo(options["repo_id"], exist_ok=True, **access)
        with tempfile.TemporaryDirectory() as folder:
            files = _save(model, state, Path(folder), dict(max_shard_size=size))
            return _upload(model, state.mesh, Path(folder), files, options)


def _named(method: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(method).bind(*args, **kwargs)
    return {name: value for name, value in bound.arguments.items() if name != "kwargs"} | kwargs


def _groups(mesh: DeviceMesh | None) -> list[Any]:
    return [] if mesh is None else mesh.get_all_groups()


def _writes(mesh: DeviceMesh | None) -> bool:
    return mesh is None or not any(mesh.get_coordinate() or ())


def _meet(mesh: DeviceMesh | None, what: str) -> None:
    """Dense scripts often leave these calls to the first rank, which then raises whatever the others are doing."""
    for group in _groups(mesh):
        await_others(group, what)
    meet(mesh, f"{what}()")


def _save(model: Any, state: DenseState, folder: Path, options: dict[str, Any]) -> list[Path]:
    """`options` are keywords of the dense method. On the rank that writes, returns the files, from `folder` on."""
    writes, variant = _writes(state.mesh), options.get("variant")
    # The model inside peft's wrapper has a `peft_config` too, but transformers saves all its weights.
    adapted = not is_pretrained(model) or getattr(model, "_hf_peft_config_loaded", False)
    files = {} if adapted else shards.plan_files(model, state.outline, options["max_shard_size"], variant)

    def on_first_rank(step: Callable[..., Any], *arguments: Any) -> Any:
        with failing_together(state.mesh, f"save to {folder}", OSError):
            try:
                return step(*arguments) if writes else None
            except Exception:
                cleanup.close()  # before any rank hears of it
                raise

    with ExitStack() as cleanup:
        staged = on_first_rank(_stage, folder, cleanup)
        if adapted:
            wanted = state.on_any_rank(on_first_rank(_adapter_needs, model, state, options) or ())
            on_first_rank(_save_as_dense, model, state.outline | state.gather(wanted, writes), staged, options)
        else:
            on_first_rank(_save_as_dense, model, {}, staged, options)  # only the configs
            writer = shards.Writer(model, state.outline, staged, options.get("save_original_format", True))
            for file, batches in files.items():
                on_first_rank(writer.begin, file, batches)
                for batch in batches:
                    on_first_rank(writer.add, state.gather(batch, writes))
            if len(files) > 1:
                on_first_rank(writer.write_index, variant)
        return on_first_rank(_publish, staged, folder, cleanup)


def _check(model: nn.Module, max_shard_size: Any) -> None:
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


def _adapter_needs(model: Any, state: DenseState, options: dict[str, Any]) -> list[str]:
    """The tensors that peft would pick. It adds the embeddings if they were resized, or have an adapter."""
    from peft import get_peft_model_state_dict

    embeddings = options.get("save_embedding_layers", "auto")
    with warnings.catch_warnings(action="ignore"):  # it gives them again as it saves
        picks = [
            get_peft_model_state_dict(model, dict(state.outline), adapter, save_embedding_layers=embeddings)
            for adapter in model.peft_config
        ]
    picked = {id(blank) for each in picks for blank in each.values()}
    return [name for name, blank in state.outline.items() if id(blank) in picked]


def _stage(folder: Path, cleanup: ExitStack) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    staged = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix=".saving-", dir=folder)))
    for card in folder.glob("README.md"):  # peft adds to a model card, and would otherwise start a new one
        shutil.copyfile(card, staged / card.name)
    return staged


def _as_dense(model: Any) -> Any:
    """A shallow copy whose own methods run, on any global rank."""
    dense = with_dense_shapes(model)
    vars(dense).update(tp_sharding=None, should_save_on_this_rank=lambda main: True)
    return dense


def _save_as_dense(model: Any, state: dict[str, Tensor], staged: Path, options: dict[str, Any]) -> None:
    dense = _as_dense(model)
    if is_pretrained(model):
        dense.config = copy.deepcopy(model.config)  # saving writes the dtype and the class into it
    dense.save_pretrained(str(staged), state_dict=state, **options | dict(max_shard_size=2**62))


def _publish(staged: Path, folder: Path, cleanup: ExitStack) -> list[Path]:
    files = [path.relative_to(staged) for path in staged.rglob("*") if path.is_file()]
    for path in (staged, *filter(Path.is_dir, staged.iterdir())):  # each further adapter has a folder
        commit(path, folder / path.relative_to(staged))
    cleanup.close()  # before any rank returns
    return files


def _upload(model: Any, mesh: DeviceMesh | None, folder: Path, files: list[Path], options: dict[str, Any]) -> Any:
    """By the dense model's `push_to_hub`, which finds those files where it would have saved the model."""

    def link(target: str, **_: Any) -> None:
        for file in files:
            Path(target, file).parent.mkdir(exist_ok=True)
            if file.name != "README.md":  # which it writes anew
                Path(target, file).symlink_to((folder / file).resolve())

    dense = _as_dense(model)
    vars(dense)["save_pretrained"] = link
    with ThreadPoolExecutor(1) as pool:
        upload = pool.submit(dense.push_to_hub, **options) if _writes(mesh) else None
        # It can take hours, and one wait for that long would time out.
        while any(exchange_over(_groups(mesh), bool(upload and wait([upload], 5).not_done), "push_to_hub")):
            pass
    with failing_together(mesh, f"upload to {options['repo_id']}"):
        return upload and upload.result()
