"""An adapter's state dict, into and out of a sharded model. It has the dense model's shapes, as its files do."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from tp_triton.comm.groups import meet
from tp_triton.integrations import state as fsdp
from tp_triton.integrations.patches import around, sharded_model, wrap
from tp_triton.models.io.dense_state import DenseState
from tp_triton.models.io.fill import fill, tensors_of
from tp_triton.models.io.stand_in import dense_stand_in, own_name
from tp_triton.nn.guards.meshes import is_ours
from tp_triton.nn.state import dense_shape, shard_like, split_of, splits_of, widest_mesh


def watch(_: Any) -> None:
    from peft.utils import save_and_load
    from transformers.integrations import PeftAdapterMixin

    around(save_and_load, "get_peft_model_state_dict", _dense_state)
    around(save_and_load, "_find_mismatched_keys", _cut_into_shards)
    wrap(PeftAdapterMixin, "load_adapter", _load_by_transformers)


def _dense_state(original: Callable[..., Any], model: Any, state_dict: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Gathered on every rank, as peft gives it for any DTensors. A collective, unless `state_dict` is dense already."""
    if not any(map(splits_of, model.modules())) or not (state := DenseState(model, state_dict)).has_shards:
        return original(model, state_dict, *args, **kwargs)
    meet(state.mesh, "get_peft_model_state_dict()")
    picked = original(model, state.outline, *args, **kwargs)
    names = state.names_of(picked)
    values = state.gather(state.on_any_rank(names.values()), keep=True)
    return picked | {key: values[name] for key, name in names.items()}


def _cut_into_shards(
    original: Callable[..., Any],
    model: Any,
    peft_model_state_dict: dict[str, Any],
    ignore_mismatched_sizes: bool = False,
) -> Any:
    """peft would compare with the shape of a weight that keeps an axis, and take a misfit for this rank's shard."""
    values = dict(peft_model_state_dict)
    fsdp.reshard(model)
    for path, parameter in model.named_parameters(remove_duplicate=False):
        owner, _, key = path.rpartition(".")
        value, module = values.get(name := own_name(path)), model.get_submodule(owner)
        if not isinstance(value, Tensor) or isinstance(value, DTensor) or not (is_ours(parameter) or splits_of(module)):
            continue
        if value.shape == (shape := dense_shape(parameter, split_of(module, key))):
            values[name] = shard_like(value, module, key) if is_ours(parameter) or ignore_mismatched_sizes else value
        elif not ignore_mismatched_sizes:
            raise RuntimeError(
                f"size mismatch for {name}: the adapter has {list(value.shape)}, and the model {list(shape)}"
            )
    return original(model, values, ignore_mismatched_sizes)


def _load_by_transformers(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' own `load_adapter` adds the adapter through peft, and then reads it into a dense stand-in."""
    if not sharded_model(model):
        return original(model, *args, **kwargs)
    load = model._load_pretrained_model

    def load_stand_in(*, model: Any, **arguments: Any) -> Any:
        fsdp.reshard(model)
        result = load(model=(dense := dense_stand_in(model, with_adapters=True)), **arguments)
        loaded = {name: value for name, value in tensors_of(dense).items() if not value.is_meta}
        values = {name: loaded[own_name(name)] for name in tensors_of(model) if own_name(name) in loaded}
        fill(model, values, widest_mesh(model), "the adapter")
        return result

    vars(model)["_load_pretrained_model"] = load_stand_in
    try:
        return original(model, *args, **kwargs)
    finally:
        del vars(model)["_load_pretrained_model"]
