"""What `parallelize` adds to a model as a whole, and to the Hugging Face and peft models inside it."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from tp_triton import private
from tp_triton.comm.lockstep import MODEL
from tp_triton.models import compat, hints
from tp_triton.models.batching import BatchesTogether
from tp_triton.models.decoding import Decodes
from tp_triton.models.generation import Generates
from tp_triton.models.initialising import InitialisesAsDense, KeepsBuffers, without_modules
from tp_triton.models.layer import Batch, BlockLayer
from tp_triton.models.plan import Options, find
from tp_triton.models.resizing import Resizes
from tp_triton.models.roles import Role, overrides, role_of
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import arguments_of
from tp_triton.nn.base import ShardedLayer
from tp_triton.nn.fusion import fuses_unless, patch_of
from tp_triton.nn.linear import RowParallelLinear
from tp_triton.nn.state import restore_transposed_entries, splits_of
from tp_triton.ops.inputs import compare_anew, compare_inputs, one_thread, tensors_among


def apply(surgery: Surgery, whole: dict[str, dict[str, str]], plan: Any) -> None:
    """After the parts, so that these roles wrap theirs. `whole` says, by model, why each part is not sharded."""
    compare_anew(surgery.group)
    root, around = compat.unwrapped(surgery.model), compat.pretrained_around(surgery.model)
    transposes = any(s.with_axes.transposed for layer in surgery.layers.values() for s in splits_of(layer).values())
    for name, module in surgery.model.named_modules():
        # Their fast paths, for inference, read the weights of their parts.
        if isinstance(module, nn.TransformerEncoderLayer):
            surgery.set_attributes(name, activation_relu_or_gelu=0)
        if isinstance(module, nn.TransformerEncoder):
            surgery.set_attributes(name, use_nested_tensor=False)
        roles: list[Role] = []
        if known := compat.is_pretrained(module):
            names = [key for key, _ in module.named_parameters(remove_duplicate=False)]
            own = Pretrained(surgery.mesh, transposes, names, whole.get(name, {}), plan, surgery.options)
            roles += [own, InitialisesAsDense(), Resizes()]
        elif compat.unwrapped(module) is not module:
            roles.append(Model(surgery.mesh, False))
        elif module is root or not name:
            roles.append(Model(surgery.mesh, transposes))
        if module._non_persistent_buffers_set and name not in surgery.layers and (model := around.get(name)):
            roles.append(KeepsBuffers(without_modules(model)))
        if known and isinstance(module, compat.import_transformers().GenerationMixin):
            roles.append(Decodes(surgery.group))
            roles += [BatchesTogether(surgery.group), Generates(surgery.group)] if surgery.group else []
        if surgery.group and (known or (module is root and not _may_take_a_shard(surgery))):
            roles.append(ComparesInputs(surgery.group, known))
        for role in roles:
            surgery.add(name, role, may_be_patched=True)


def _may_take_a_shard(surgery: Surgery) -> bool:
    """A model whose first sharded layer is a row layer may be given each rank's own features."""
    layers: list[nn.Module | None] = [surgery.layers.get(name) for name, _ in surgery.model.named_modules()]
    first = next((layer for layer in layers if isinstance(layer, ShardedLayer)), None)
    return type(first) is RowParallelLinear


@dataclass(eq=False)
class Model(Role):
    """By which trainers, and we, know a sharded model."""

    mesh: DeviceMesh | None
    transposes: bool  # some weight has the same shape in both checkpoint layouts

    def finish(self, module: nn.Module) -> None:
        if self.transposes:
            module.register_load_state_dict_pre_hook(restore_transposed_entries)


@dataclass(eq=False)
class Pretrained(Model):
    parameters: list[str]  # those that it had, to tell a whole model from a pipeline's stage
    whole: dict[str, str]  # for a module, why it is not sharded
    plan: Any  # with which, and with these options, a second copy of it can be sharded alike
    options: Options


class _Thread(threading.local):
    compared: frozenset[int] = frozenset()  # the ids of the inputs of the model whose call it is in


_thread = _Thread()


@dataclass(eq=False)
class ComparesInputs(Role):
    """Compares its inputs among the ranks at every call: at once on the first, and then a few calls late."""

    group: str
    all_replicated: bool  # true of transformers' models. Another's later float inputs may be a rank's own cache.

    @overrides("forward")
    def forward(self, model: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            self._compare(model, args, kwargs)
            return dense(*args, **kwargs)
        outer, given = _thread.compared, [id(x) for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        if given and self.all_replicated and outer.issuperset(given):  # as a causal LM passes them to its body
            return dense(*args, **kwargs)
        with one_thread(self.group):
            self._compare(model, args, kwargs)
            _thread.compared = frozenset(given if self.all_replicated else ())
            try:
                return dense(*args, **kwargs)
            finally:
                _thread.compared = outer

    def _compare(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = tensors_among(args, kwargs)
        if not self.all_replicated:
            inputs = {name: x for i, (name, x) in enumerate(inputs.items()) if not (i and x.is_floating_point())}
        compare_inputs(model, self.group, "a call of the model", inputs, pace=MODEL)


def slice_between_layers(surgery: Surgery, stack: str) -> None:
    owner, _, layers = stack.rpartition(".")
    unusual = tuple(key for key in arguments_of(surgery.get(owner)) if key not in hints.DECODER_ARGUMENTS)
    surgery.add(owner, SequenceParallel(surgery.group, layers, unusual))


@dataclass(eq=False)
class SequenceParallel(Role):
    """On the model that calls the layers. The keyword `tp_batch` tells them to return slices, and what those are of.

    Without it, each layer takes its slice as it starts, and gathers as it ends.
    """

    group: str
    layers: str
    unusual: tuple[str, ...]  # arguments that the loop over the layers may add to the hidden states

    @overrides("forward")
    def forward(self, model: nn.Module, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        ids, embedded = args[0] if args else kwargs.get("input_ids"), kwargs.get("inputs_embeds")
        shape: list[int] = []
        if isinstance(ids, Tensor):
            shape = [*ids.shape]
        elif isinstance(embedded, Tensor):
            shape = [*embedded.shape[:-1]]
        is_long = len(shape) > 1 and shape[-1] > 1
        if is_long and fuses_unless("slices between layers", self._needs_whole(model, kwargs), model, self.group):
            kwargs = kwargs | {"tp_batch": Batch(prod(shape[:-1]), shape[-1])}
        return dense(*args, **kwargs)

    def _needs_whole(self, model: Any, kwargs: dict[str, Any]) -> str | None:
        """Why the hidden states must be gathered between the layers, if they must."""
        if kwargs.get("output_hidden_states", model.config.output_hidden_states):
            return "the hidden states are asked for"
        for name in self.unusual:
            if kwargs.get(name) is not None:
                return f"{name} is given"
        if private.has_global_hooks():
            return "a hook is registered for all modules"
        layers = list(find(model, self.layers))
        for place, outer in enumerate(layers):
            layer = _inside_wrappers(outer)
            if (role := role_of(layer, BlockLayer)) is None:
                return f"layer {place} has been replaced or wrapped by a {type(layer).__name__}"
            hooked = any([private.has_hooks(each, (compat.RECORDING, compat.FSDP)) for each in (outer, layer)])
            if hooked or "forward" in layer.__dict__ or role.is_patched(layer):
                return f"layer {place} has a hook or a patched forward"
            if role.is_last != (place == len(layers) - 1) or place >= model.config.num_hidden_layers:
                return "layers have been added, removed or reordered"
        return patch_of(model)


def _inside_wrappers(layer: Any) -> Any:
    """PyTorch's wrappers for checkpointing and compiling pass their arguments on."""
    while type(layer).__module__.startswith(("torch._dynamo.", "torch.distributed.algorithms.")):
        layer = next(iter(layer.children()))
    return layer
