"""The dense model, as transformers' and peft's own loaders make it, but with weights that are still in their files.

The loaders choose the files, convert names and layouts, tie and untie, initialise what is missing, add adapters, set
the generation config and write the report. This file has the private names of theirs that loading needs.
"""

import json
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tp_triton.models.compat import import_transformers
from tp_triton.models.io.config import class_of, read_config, require_source, unreadable_json
from tp_triton.models.io.files import INDEX, WEIGHTS, pickle_refusal, read_pieces, read_tensors, require_safetensors

Source = str | os.PathLike[str]
_ACCESS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")  # these hold for any repository
_PLACEMENT = ("device_map", "device_mesh", "distributed_config", "max_memory", "offload_folder", "tp_plan", "tp_size")
_HEADS = {"SEQ_CLS": "SequenceClassification", "TOKEN_CLS": "TokenClassification", "QUESTION_ANS": "QuestionAnswering"}
_LOAD_PIECES = "_load_and_finalize_distributed_pretrained_model"  # older versions of transformers lack it
_replacing = threading.RLock()


def read_model(
    source: Source | None, model_class: Any = None, adapter: Source | None = None, **keywords: Any
) -> tuple[Any, Any]:
    """`model_class.from_pretrained(source, **keywords)`, and its report if the keywords ask for that.

    By default the configs name the class. With an `adapter` the result is a peft model, which can be trained further.
    """
    import_transformers()
    for name in _PLACEMENT:
        if keywords.get(name) is not None:
            raise ValueError(f"{name} cannot be given: the mesh and the plan say where each weight goes")
    if keywords.get("gguf_file") is not None:
        raise ValueError("gguf_file cannot be given: only unquantized safetensors files can be loaded")
    if source is not None:
        require_source(source)
    # With None, transformers would ask at each rank's terminal. A layer that runs the hub's kernel cannot be sharded.
    keywords |= {name: bool(keywords.get(name)) for name in ("trust_remote_code", "use_kernels")}
    for_peft = {} if adapter is None else _take_adapter_keywords(keywords)
    settings = None if adapter is None else _require_adapter(adapter, for_peft)
    folder = os.path.join(source or "", keywords.get("subfolder") or "")
    with _naming_bad_json(folder, "adapter_config.json", INDEX):
        kind = _default_class(source, settings, keywords) if model_class is None else model_class
        if not isinstance(kind, type) or not hasattr(kind, "from_pretrained"):
            raise TypeError(f"model_class must be a class of transformers, such as AutoModelForCausalLM, not {kind!r}")
        with _deferring():
            result = kind.from_pretrained(source, **keywords)
    model, report = result if keywords.get("output_loading_info") else (result, None)
    reads_settings = source is not None and model.can_generate() and keywords.get("generation_config") is None
    if reads_settings and (problem := unreadable_json(folder, ["generation_config.json"])):
        warnings.warn(f"{problem}. transformers ignores it, and takes the settings from config.json", stacklevel=3)
    return (model if adapter is None else _adapted(model, adapter, for_peft)), report


def _take_adapter_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """transformers' keywords for a source's own adapter go to the one that is named apart from it."""
    own = {name: keywords[name] for name in _ACCESS if name in keywords} | (keywords.pop("adapter_kwargs", None) or {})
    return own | dict(adapter_name=keywords.pop("adapter_name", "default"))


def _require_adapter(source: Source, keywords: dict[str, Any]) -> dict[str, Any]:
    """Its config. Where a folder lacks a file, peft would go on to look for a repository of that name."""
    require_source(source)
    folder = os.path.join(source, keywords.get("subfolder") or "")
    with _naming_bad_json(folder, "adapter_config.json"):
        settings = _adapter_config(source, hub_keywords(keywords))
    if settings is None:
        raise FileNotFoundError(f"the adapter {source} has no adapter_config.json")
    names = ("adapter_model.safetensors", "adapter_model.bin")
    if os.path.isdir(source) and not any(os.path.isfile(os.path.join(folder, name)) for name in names):
        raise FileNotFoundError(f"the adapter {source} has no {names[0]}")
    return settings


def _adapter_config(source: Source, hub: dict[str, Any]) -> Any:
    from transformers.utils import find_adapter_config_file

    if os.path.isdir(source):  # transformers 5.17 would not look into a local subfolder
        source, hub = os.path.join(source, hub.get("subfolder", "")), {}
    if (path := find_adapter_config_file(os.fspath(source), **hub)) is None:
        return None
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def _adapted(model: Any, source: Source, keywords: dict[str, Any]) -> Any:
    try:
        from peft import PeftModel
        from peft.utils import save_and_load
    except ImportError as error:
        raise ValueError("an adapter needs peft: pip install peft") from error
    with (
        _deferring(),
        _replaced(save_and_load, "safe_load_file", _read_file),
        _replaced(save_and_load, "torch_load", _refuse_pickle),
    ):
        return PeftModel.from_pretrained(model, os.fspath(source), is_trainable=True, **keywords).eval()


def find_files(source: Source, **hub: Any) -> list[str]:
    """The files of weights, for a model that has no config."""
    if os.path.isfile(source):
        return [os.fspath(source)]
    from transformers import modeling_utils

    unused = dict.fromkeys(("variant", "gguf_file", "use_safetensors", "user_agent", "is_remote_code"))
    with _naming_bad_json(os.path.join(source, hub.get("subfolder", "")), INDEX), _deferring():
        found = modeling_utils._get_resolved_checkpoint_files(
            pretrained_model_name_or_path=source, download_kwargs=hub, **unused
        )
    return found[0]


def hub_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Those of transformers' keywords that say where the source's files are."""
    return {name: keywords[name] for name in (*_ACCESS, "revision", "subfolder") if keywords.get(name) is not None}


def _default_class(source: Any, adapter: dict[str, Any] | None, keywords: dict[str, Any]) -> Any:
    """`adapter` is the config of one that will be added. If it has a task's head, the model needs a place for that."""
    import transformers

    config, hub, trusted = keywords.get("config"), hub_keywords(keywords), keywords["trust_remote_code"]
    own = None if source is None else _adapter_config(source, hub)
    if own and config is None and not os.path.isfile(os.path.join(source, hub.get("subfolder", ""), "config.json")):
        config = own.get("base_model_name_or_path")
        if not config:
            raise ValueError(f"the adapter {source} names no base model: name that, and pass this as adapter=")
    if not isinstance(config, transformers.PreTrainedConfig):
        config = read_config(config or source, trust_remote_code=trusted, **hub)
    if head := _HEADS.get((adapter or own or {}).get("task_type", "")):
        return getattr(transformers, f"AutoModelFor{head}")
    return class_of(config, trusted)


@contextmanager
def _naming_bad_json(folder: str, *names: str) -> Iterator[None]:
    """The parser's own error names no file."""
    try:
        yield
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        if problem := unreadable_json(folder, names):
            raise ValueError(problem) from error
        raise


@contextmanager
def _deferring() -> Iterator[None]:
    from transformers import core_model_loading, modeling_utils

    bases = modeling_utils.PreTrainedModel.__mro__
    replacements: list[tuple[Any, str, Any]] = [
        (modeling_utils, "get_hf_quantizer", _unquantized),
        (modeling_utils, "_get_resolved_checkpoint_files", _only_safetensors),
        (modeling_utils, "auto_conversion", _refuse_pickle),  # which would have the hub open a pull request
        (modeling_utils, "load_state_dict", _read_file),  # for the dtype, if the config has none
        (modeling_utils.PreTrainedModel, "_load_pretrained_model", _load_deferred),
        *[(base, _LOAD_PIECES, _load_pieces) for base in bases if _LOAD_PIECES in vars(base)],
        # Under Accelerate's settings for FSDP, all ranks but the first would get zeros, to be overwritten later.
        (modeling_utils, "is_fsdp_enabled", lambda _: False),
        (core_model_loading, "tqdm", lambda _, steps, **__: steps),  # the time is spent later, with a bar of ours
    ]
    with ExitStack() as stack:
        for owner, name, ours in replacements:
            stack.enter_context(_replaced(owner, name, ours))
        # The caller's default device would become a device map. In inference mode, a cast would look like a view.
        with torch.device("cpu"), torch.inference_mode(False):
            yield


@contextmanager
def _replaced(owner: Any, name: str, ours: Callable[..., Any]) -> Iterator[None]:
    """In this thread, `ours` is called for a module's function or a class's method, and gets that as first argument."""
    thread = threading.get_ident()

    def either(*args: Any, **kwargs: Any) -> Any:
        return ours(theirs, *args, **kwargs) if threading.get_ident() == thread else theirs(*args, **kwargs)

    with _replacing:
        theirs, before = getattr(owner, name), vars(owner)[name]
        setattr(owner, name, staticmethod(either) if isinstance(before, staticmethod) else either)
        try:
            yield
        finally:
            setattr(owner, name, before)


def _unquantized(theirs: Any, config: Any, asked: Any, *args: Any, **kwargs: Any) -> Any:
    if asked is not None:
        raise ValueError("quantization_config cannot be given: only unquantized weights can be sharded")
    if any(getattr(part, "quantization_config", None) for part in (config, config.get_text_config(decoder=True))):
        raise ValueError(
            f"this {config.model_type} checkpoint is quantized, and only unquantized weights can be loaded"
        )
    return theirs(config, asked, *args, **kwargs)


def _only_safetensors(theirs: Any, **arguments: Any) -> Any:
    """A pickle on the hub is not even downloaded."""
    source = arguments["pretrained_model_name_or_path"]
    if source is not None and not os.path.exists(source):
        if arguments["use_safetensors"] is False:
            raise pickle_refusal(source)
        arguments["use_safetensors"] = True
    try:
        files, index = theirs(**arguments)
    except KeyError as error:
        raise ValueError(f"the index of {source} is not an index of safetensors files: {error!r}") from error
    except OSError as error:
        if "no file named" not in str(error) or arguments["variant"] or arguments["use_safetensors"] is False:
            raise
        # Their message would suggest a pickle.
        raise FileNotFoundError(f"{source} has neither {WEIGHTS} nor {INDEX}, and no other format is read") from None
    require_safetensors(files or ())
    return files, index


def _refuse_pickle(_: Any, source: Any, **__: Any) -> None:
    raise pickle_refusal(source)


def _read_file(_: Any, path: Any, **__: Any) -> dict[str, torch.Tensor]:
    return read_tensors([path])


def _load_pieces(_: Any, model: Any, folder: str, *__: Any) -> Any:
    """transformers' own would read the whole model on each rank, in a collective of all the job's ranks.

    Such a checkpoint has the model's own names and layouts, and must have all its tensors.
    """
    from transformers.modeling_utils import LoadStateDictConfig

    stored, wanted = read_pieces(folder), model.state_dict()
    if missing := [name for name in wanted if name not in stored]:
        raise ValueError(f"the distributed checkpoint {folder} lacks {len(missing)} tensors, such as {missing[:4]}")
    settings = LoadStateDictConfig(pretrained_model_name_or_path=folder, dtype=model.dtype, weight_mapping=[])
    report = model._load_pretrained_model(model, {name: stored[name] for name in wanted}, None, settings)[0]
    del model._weight_conversions  # so that saving applies the family's
    return model._finalize_model_loading(model, settings, report)


def _load_deferred(theirs: Any, model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any) -> Any:
    if state_dict is None and checkpoint_files:
        state_dict = read_tensors(checkpoint_files)
    return theirs(model, state_dict, checkpoint_files, *args, **kwargs)
