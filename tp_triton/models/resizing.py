"""`resize_token_embeddings` on a sharded model.

transformers' own code draws the new rows, on the CPU, as for a model that it has just loaded. In place of the old
weight it is given zeros that take no memory, and the old rows go from rank to rank.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributions import MultivariateNormal, constraints

from tp_triton.comm.groups import link_named, locate, meet
from tp_triton.models.gathered import stand_in, whole
from tp_triton.models.roles import Role, overrides
from tp_triton.nn.base import ParallelModule, ShardedLayer
from tp_triton.nn.state import split_of, widest_mesh
from tp_triton.sharding import local, span

_ROWS_AT_ONCE = 4096  # in fp32


class Resizes(Role):
    """The parameters stay the same objects, so all that is tied to them stays tied. Collectives."""

    @overrides("resize_token_embeddings")
    def resize(self, model: Any, dense: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (mesh := widest_mesh(model)) is not None and mesh.ndim > 1:
            raise ValueError(
                "FSDP2 has fixed the size of each parameter: call resize_token_embeddings before fully_shard"
            )
        meet(mesh, f"resize_token_embeddings of {[*args, *kwargs.items()]}")
        return dense(*args, **kwargs)

    @overrides("_get_resized_embeddings")
    def embedding(
        self, model: Any, dense: Callable[..., Any], /, old_embeddings: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(old_embeddings, nn.Embedding):
            return dense(old_embeddings, *args, **kwargs)
        old_embeddings.padding_idx = _resize(model, old_embeddings, dense, args, kwargs).padding_idx
        return old_embeddings

    @overrides("_get_resized_lm_head")
    def head(self, model: Any, dense: Callable[..., Any], /, old_lm_head: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(old_lm_head, nn.Linear):
            return dense(old_lm_head, *args, **kwargs)
        if kwargs.get("transposed"):
            raise ValueError(
                f"{type(model).__name__} has a weight with a column for each token, which cannot be resized in a "
                "sharded model: resize the dense model, and then call tp_triton.parallelize"
            )
        _resize(model, old_lm_head, dense, args, kwargs)
        return old_lm_head

    @overrides("_init_added_embeddings_weights_with_mean")
    def draw(
        self,
        model: Any,
        dense: Any,
        /,
        old_embeddings: Any,
        new_embeddings: Any,
        old_num_tokens: int,
        added_num_tokens: int,
    ) -> None:
        """From a normal distribution with the old rows' mean and 1e-9 times their covariance, as transformers does."""
        if (layer := vars(old_embeddings).get("tp_resized")) is None:
            return dense(old_embeddings, new_embeddings, old_num_tokens, added_num_tokens)
        if layer.weight.is_meta:
            return
        mean, covariance = _moments(layer)
        rows, narrow = mean, 1e-9 * covariance
        if constraints.positive_definite.check(narrow).all():
            rows = MultivariateNormal(mean, narrow).sample((added_num_tokens,))
        new_embeddings.weight.data[old_num_tokens:] = rows


def _on_host(layer: nn.Module, name: str) -> Tensor:
    """The bias has its values, since transformers takes their mean."""
    if name == "bias":
        bias = whole(layer, name)
        return nn.Parameter(torch.zeros_like(bias, device="cpu") if bias.is_meta else bias.cpu(), False)
    return nn.Parameter(torch.zeros((), dtype=layer.weight.dtype, device="cpu").expand(layer.weight.shape), False)  # type: ignore[arg-type]


def _moments(layer: Any) -> tuple[Tensor, Tensor]:
    """Of the weight's rows, on the CPU."""
    pieces, count = local(layer.weight.detach()).split(_ROWS_AT_ONCE), len(layer.weight)

    def average(terms: Any) -> Tensor:
        total: Any = sum(terms)
        is_split = isinstance(layer, ShardedLayer) and layer.group
        return (link_named(layer.group).run("all_reduce", total) if is_split else total) / count

    mean = average(piece.sum(0, dtype=torch.float32) for piece in pieces)
    centred = (piece.float() - mean for piece in pieces)
    return mean.cpu(), average(piece.T @ piece for piece in centred).cpu()


@torch.no_grad()
def _resize(model: Any, layer: Any, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Returns the dense layer that `method` has made."""
    if split_of(layer, "weight").dim not in (None, 0):
        raise ValueError(f"a {type(layer).__name__} is not split by its vocabulary, so it cannot be resized")
    old = stand_in(layer, _on_host)
    vars(old)["tp_resized"] = layer
    new = method(old, *args, **kwargs)
    for name, _ in layer.named_parameters(recurse=False):
        _set_rows(layer, name, getattr(new, name).detach())
    for module in model.modules():  # the layer, and those that are tied to it
        if module._parameters.get("weight") is layer.weight:
            if (bias := module._parameters.get("bias")) is not None:  # transformers pads a tied head's with zeros
                _set_rows(module, "bias", torch.zeros(len(layer.weight), dtype=bias.dtype, device="cpu"))
            _note_size(module, len(layer.weight))
    return new


def _set_rows(layer: Any, name: str, new: Tensor) -> None:
    if len(parameter := getattr(layer, name)) != len(new):
        parameter.grad = None
        parameter.data = _with_rows(layer, name, new)


def _with_rows(layer: Any, name: str, new: Tensor) -> Tensor:
    """The parameter with `new`'s number of rows. Its own rows stay, and the rest are the first rank's."""
    parameter = getattr(layer, name)
    mesh = parameter.device_mesh if isinstance(parameter, DTensor) else None
    (group, ranks, rank), split = locate(mesh), replace(split_of(layer, name), shape=tuple(new.shape))
    if parameter.is_meta:
        return split.distribute(new.to("meta"), mesh)
    resized = split.distribute(new, mesh) if mesh else new.to(parameter.device)
    before, after = local(parameter.detach()), local(resized)

    def rows(count: int, rank: int) -> range:
        return range(count) if split.dim is None else span(count, ranks, rank)

    def part(tensor: Tensor, held: range, wanted: range) -> Tensor:
        return tensor[wanted.start - held.start : wanted.stop - held.start]

    def send(source: int, offered: range, values: Tensor) -> None:
        for target in range(1 if split.dim is None else ranks):
            needed = rows(len(new), target)
            if not (common := range(max(offered.start, needed.start), min(offered.stop, needed.stop))):
                continue
            piece = part(values, offered, common).to(after.device) if rank == source else None
            if group and (split.dim is None or source != target):
                piece = after.new_empty((len(common), *after.shape[1:])) if piece is None else piece.contiguous()
                dist.broadcast(piece, group=mesh.get_group(), group_src=source)  # type: ignore[union-attr]
            if piece is not None and (split.dim is None or rank == target):
                part(after, needed, common).copy_(piece)

    for source in range(1 if split.dim is None else ranks):
        send(source, rows(len(parameter), source), before)
    send(0, range(len(parameter), len(new)), new[len(parameter) :])
    return resized


def _note_size(module: Any, count: int) -> None:
    setattr(module, "num_embeddings" if isinstance(module, nn.Embedding) else "out_features", count)
    if isinstance(module, ShardedLayer):
        module.splits = module._splits()  # type: ignore[operator]
        ParallelModule.changes += 1
