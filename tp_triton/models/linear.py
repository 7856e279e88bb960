"""A model's linear layers, its embeddings and its dropout. Ours take their place."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from inspect import Parameter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from tp_triton.models import compat, hints
from tp_triton.models.compat import is_conv1d
from tp_triton.models.plan import join
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import arguments_of, trace
from tp_triton.nn.dropout import Dropout
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.nn.vocabulary import VocabParallelEmbedding, check_embedding


class ScaledEmbedding(VocabParallelEmbedding):
    """transformers' scaled embeddings. Those that keep the scale in a tensor round it to the weight's dtype."""

    def __init__(self, *sizes: Any, scale: float, rounds: bool, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.scalar_embed_scale, self.rounds = scale, rounds

    @property
    def embed_scale(self) -> Any:
        scale = self.scalar_embed_scale
        return torch.full((), scale, dtype=torch.float32, device="cpu").to(self.weight.dtype) if self.rounds else scale

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale


class ModelDropout(Dropout, nn.Dropout):
    """Still an `nn.Dropout`, for the code that looks for those to set their rate."""

    inplace = False


def require(name: str, module: Any, kind: type) -> None:
    """A subclass or a wrapper may compute anything."""
    if type(module) is not kind:
        found = f"{type(module).__module__}.{type(module).__name__}"
        raise ValueError(f"{name} is a {found}, and only a plain nn.{kind.__name__} can be sharded that way")


def features_of(layer: Any) -> tuple[int, int] | None:
    """A linear layer's inputs and outputs. None for anything else."""
    layer = compat.base_of(layer)
    plain = type(layer) in (nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear)
    if not (plain or is_conv1d(layer) or (compat.is_builtin(layer) and type(layer).__name__ in hints.LINEARS)):
        return None
    rows, columns = layer.weight.shape
    return (rows, columns) if is_conv1d(layer) else (columns, rows)


def features(surgery: Surgery, name: str) -> tuple[int, int]:
    """`features_of` a layer that is to be sharded."""
    layer = compat.core_of(surgery.get(name))
    if (found := features_of(layer)) is None:
        require(name, layer, nn.Linear)
    held = {key for key, _ in (*layer.named_parameters(), *layer.named_buffers())}
    if held - {"bias"} != {"weight"} or type(layer.weight) is not nn.Parameter or not layer.weight.is_floating_point():
        raise ValueError(f"{name} holds {sorted(held)}, not just a plain floating-point weight and a bias")
    assert found is not None
    return found


def replace(surgery: Surgery, name: str, make: Callable[..., nn.Module], row: bool = False) -> str:
    """`make` takes the features of the side that is not split. Returns the name of the layer inside peft's wrapper."""
    path = core_name(surgery, name)
    whole, bias = features(surgery, path)[row], surgery.get(path).bias is not None
    surgery.replace(path, make(whole, bias=bias, device="meta", mesh=surgery.mesh))
    return path


def core_name(surgery: Surgery, name: str) -> str:
    return join(name, compat.path_inside(surgery.get(name)))


def column(surgery: Surgery, name: str, kind: type = ColumnParallelLinear, **options: Any) -> str:
    return replace(surgery, name, partial(kind, out_features=features(surgery, name)[1], **options))


def lone_column(surgery: Surgery, name: str) -> None:
    column(surgery, name)
    if surgery.checks_plan:
        _require_one_tensor(surgery, name)


def row(surgery: Surgery, name: str) -> str:
    return replace(surgery, name, partial(RowParallelLinear, features(surgery, name)[0]), row=True)


def shard_dropout(surgery: Surgery, name: str) -> None:
    require(name, module := surgery.get(name), nn.Dropout)
    surgery.replace(name, ModelDropout(module.p, mesh=surgery.mesh, sharded=True))


def embedding(surgery: Surgery, name: str) -> None:
    module = surgery.get(name := core_name(surgery, name))
    make: Callable[..., nn.Module] = VocabParallelEmbedding
    if (scale := scale_of(module)) is not None:
        make = partial(ScaledEmbedding, scale=scale, rounds=isinstance(getattr(module, "embed_scale", None), Tensor))
    else:
        require(name, module, nn.Embedding)
    check_embedding(name, module)
    surgery.replace(name, make(*module.weight.shape, module.padding_idx, mesh=surgery.mesh, device="meta"))


def scale_of(module: nn.Module) -> float | None:
    """By which one of transformers' scaled embeddings multiplies."""
    scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", None))
    scaled = isinstance(module, nn.Embedding) and compat.is_builtin(module) and isinstance(scale, int | float)
    return scale if scaled else None


def replace_dropouts(surgery: Surgery) -> None:
    """Those that no style has claimed act on replicated activations, so all ranks need one mask."""
    for name, module in surgery.modules():
        if type(module) is nn.Dropout and name not in surgery.layers and name not in surgery.kept:
            surgery.replace(name, ModelDropout(module.p, mesh=surgery.mesh))


def ends_of(model: Any) -> list[nn.Module]:
    """A Hugging Face model's token embedding and its head, if it has them."""
    try:
        ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    except (NotImplementedError, AttributeError):
        return []
    return [end for end in ends if isinstance(end, nn.Module)]


def vocabulary_of(model: Any) -> Iterator[tuple[str, nn.Module, str]]:
    """Those two, and what is tied to them, each with its name and style. peft may have wrapped any of them."""
    ends = [end for end in map(compat.core_of, ends_of(model)) if _end_style(end)]
    held = {id(parameter) for end in ends for parameter in end.parameters(recurse=False)}
    found: list[str] = []
    for name, module in model.named_modules(remove_duplicate=False):
        core = compat.core_of(module)
        if held & set(map(id, core.parameters(recurse=False))) and not name.startswith(tuple(found)):
            if core is not module:
                found.append(f"{name}.")
            yield name, core, _end_style(core) or "alias"


def _end_style(module: nn.Module) -> str | None:
    if type(module) is nn.Embedding or scale_of(module) is not None:
        return "embedding"
    return "head" if features_of(module) else None


def _require_one_tensor(surgery: Surgery, name: str) -> None:
    """Refuses a layer whose output the module around it splits along the features, if that can be traced."""
    path, _, key = name.rpartition(".")
    owner = surgery.get(path)
    arguments = arguments_of(owner)
    given = [each for place, each in enumerate(arguments) if not place or arguments[each].default is Parameter.empty]
    opened = [each for each, child in owner.named_children() if not list(child.parameters())]
    if surgery.ranks == 1 or (result := trace(owner, given, opened=opened)) is None:
        return
    calls = [node for node in result.graph.nodes if node.op == "call_module" and node.target == key]
    if any(_cuts_features(user) for node in calls for user in node.users):
        raise ValueError(
            f"{name} computes several tensors at once, such as gate and up, or Q, K and V, and 'column' does not give "
            "a rank the same features of each. Use the style 'mlp' with packed=True, or 'attention'."
        )


def _cuts_features(node: Node) -> bool:
    if node.target is operator.getitem:
        index = node.args[1]
        return (
            isinstance(index, tuple) and index[0] is ... and isinstance(index[-1], slice) and index[-1] != slice(None)
        )
    if node.target is F.glu:
        return True
    is_cut = node.target in ("chunk", "split", "tensor_split", torch.chunk, torch.split, torch.tensor_split)
    return is_cut and bool(node.kwargs.get("dim", node.args[2] if len(node.args) > 2 else 0) == -1)
