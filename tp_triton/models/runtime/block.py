"""A Hugging Face layer as our block: its own attention module between our projections, and then one pipeline."""

from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from tp_triton import private
from tp_triton.models.plan import Layer
from tp_triton.models.runtime.attention import ready
from tp_triton.models.runtime.seeds import drops
from tp_triton.models.runtime.sequence import FSDP, RECORDING, Batch
from tp_triton.models.runtime.steps import Steps, base_of
from tp_triton.nn.fusion import Part, fuses_unless, obstacle
from tp_triton.ops import pairs


class Names(NamedTuple):
    """Of the parts whose weights a call reads, from the layer on."""

    qkv: tuple[str, ...]  # none if attention reads its input in other ways too, and so projects it itself
    out: str
    mlp: tuple[str, ...]  # the activated layer, the one that it gates if any, and the row layer
    norms: tuple[str, ...]
    head_norms: tuple[str, ...]


class BlockLayer(nn.Module):
    """If a part has a hook, or has been wrapped or replaced, the layer's own forward runs, on all the tokens."""

    tp_layer: Layer
    tp_names: Names
    tp_kinds: dict[str, type]  # of its modules, as `parallelize` left them
    tp_foreign: str | None  # why it was never fit to be fused
    tp_arguments: tuple[str, ...]  # the names of its forward's
    tp_defaults: dict[str, Any]  # of those that attention has no default for
    tp_group: str
    tp_ranks: int
    tp_scatters: bool
    tp_last: bool

    def forward(self, *args: Any, tp_batch: Batch | None = None, **kwargs: Any) -> Any:
        named = {**self.tp_defaults, **dict(zip(self.tp_arguments, args)), **kwargs}
        x, parts = named.pop(self.tp_arguments[0]), dict(self.named_modules(remove_duplicate=False))
        given_slice, gives_slice = tp_batch is not None and x.dim() == 2, tp_batch is not None and not self.tp_last
        batch = tp_batch if tp_batch and given_slice else Batch(x.shape[0], x.shape[1])
        if not fuses_unless("layer", self.tp_obstacle(parts, named, given_slice or x.dim() == 3)):
            x = self.tp_gathered(x, batch) if given_slice else x
            args, kwargs = ((x, *args[1:]), kwargs) if args else (args, kwargs | {self.tp_arguments[0]: x})
            y = super().forward(*args, **kwargs)
            return self.tp_sliced(y, batch) if gives_slice else y
        # A step of decoding has too few tokens to be worth two more collectives.
        if tp_batch is None and not (self.tp_scatters and batch.length > 1):
            return self.tp_run(parts, x, named, None)
        y = self.tp_run(parts, x if given_slice else self.tp_sliced(x, batch), named, batch)
        return y if gives_slice else self.tp_gathered(y, batch)

    def tp_sliced(self, x: Tensor, batch: Batch) -> Tensor:
        return pairs.split(batch.flattened(x, self.tp_ranks), self.tp_group, -2)

    def tp_gathered(self, x: Tensor, batch: Batch) -> Tensor:
        return batch.restored(pairs.gather(x, self.tp_group, -2, x.shape[0] * self.tp_ranks))

    def tp_watched(self) -> bool:
        """Whether code of the user's sees this layer's input or output."""
        return "forward" in self.__dict__ or private.has_hooks(self, (RECORDING, FSDP))

    def tp_obstacle(self, parts: dict[str, Any], named: dict[str, Any], batched: bool) -> str | None:
        if self.tp_foreign is not None:
            return self.tp_foreign
        if not batched or named.get("encoder_hidden_states") is not None:
            return "it is not called as self-attention over a batch"
        layer, kinds, names = self.tp_layer, self.tp_kinds, self.tp_names
        for name in (*names.qkv, names.out, *names.mlp, *names.norms, *names.head_norms):
            if name not in parts:
                return f"{name} has been removed, or what held it has been replaced or wrapped"
        found = [
            Part(name, part, (kinds[name],) if name in kinds else (), called=(RECORDING,) * (name == layer.attention))
            for name, part in parts.items()
            if name
        ]
        leader = parts[base_of(parts, names.out)]
        if reason := obstacle(found, leader):
            return reason
        for name in layer.rates:
            if drops(self, name):
                return f"{name} is on"
        mlp = parts[layer.mlp]
        if getattr(mlp, mlp.tp_mlp.activation, None) is not mlp.tp_activation[0]:
            return f"{layer.mlp}.{mlp.tp_mlp.activation} has been replaced"
        return f"{names.out} has its own sequence_parallel=True" if leader.sequence_parallel else None

    def tp_run(self, parts: dict[str, Any], x: Tensor, named: dict[str, Any], scattered: Batch | None) -> Tensor:
        """With `scattered`, `x` and the result are this rank's slice of that batch."""
        layer, names = self.tp_layer, self.tp_names
        norms, linears = (*names.norms, *names.head_norms), (*names.qkv, names.out, *names.mlp)
        steps = Steps(parts, norms, linears, parts[base_of(parts, names.out)], scattered is not None)
        normed, x = steps.open_branch(layer.attention_norm, x)
        attended = self.tp_attend(steps, normed, named, scattered)
        del normed
        activation, scale = parts[layer.mlp].tp_activation[1], float(getattr(self, layer.scale)) if layer.scale else 1.0
        if fuses_unless("block", self.tp_interruption(steps)):
            later = (layer.mlp_norm, layer.after_attention, layer.after_mlp)
            return steps.block((names.out, *names.mlp), later, activation, scale, x, attended)

        def closed(branch: Tensor, norm: str | None, dropout: str | None) -> Tensor:
            branch = steps.dropout(dropout, steps.norm(norm, branch))
            return branch if scale == 1 else branch * scale

        first = closed(steps.row(names.out, attended), layer.after_attention, layer.attention_dropout)
        parallel = self.tp_parallel()
        normed, x = steps.open_branch(layer.mlp_norm, x, None if parallel else first)
        second = closed(steps.mlp(names.mlp, activation, normed), layer.after_mlp, layer.mlp_dropout)
        return second + first + x if parallel else second + x

    def tp_parallel(self) -> bool:
        parallel = self.tp_layer.parallel
        return getattr(self, parallel) if isinstance(parallel, str) else parallel

    def tp_interruption(self, steps: Steps) -> str | None:
        """What the block op cannot do, if the layer needs it."""
        layer, names = self.tp_layer, self.tp_names
        if self.tp_parallel():
            return "the residual is parallel"
        if layer.mlp_norm is None:
            return "there is no norm before the MLP"
        reasons = [f"{name} is on" for name in (layer.attention_dropout, layer.mlp_dropout) if steps.drops(name)]
        reasons += [f"{name} has an adapter" for name in (names.out, *names.mlp) if steps.adapters(name)]
        later = [steps.parts[name] for name in names.norms if name != layer.attention_norm]
        kinds = [(getattr(norm, norm.tp_norm.eps), norm.tp_norm.centres) for norm in later]
        reasons += ["its norms differ in eps or in kind" for kind in kinds if kind != kinds[0]]
        return reasons[0] if reasons else None

    def tp_attend(self, steps: Steps, normed: Tensor, named: dict[str, Any], scattered: Batch | None) -> Tensor:
        """This rank's heads. Attention is handed its projections' results, and what follows the core passes through."""
        layer, names, parts = self.tp_layer, self.tp_names, steps.parts
        shards = steps.columns(names.qkv, normed) if names.qkv else []
        if scattered is not None and not names.qkv:
            normed = self.tp_gathered(normed, scattered)
        elif scattered is not None:  # attention takes only a shape from its input
            shards = [scattered.restored(shard) for shard in shards]
            normed = normed.new_empty(()).expand(*scattered, normed.shape[-1])
        stand_ins: dict[Any, Any] = {names.out: _same, layer.attention_dropout or names.out: _same}
        for name, shard in zip(names.qkv, shards):
            stand_ins[name] = partial(ready, parts[base_of(parts, name)].for_attention(shard))
        for name in names.head_norms:
            stand_ins[name] = partial(steps.norm, name)
        prefix = f"{layer.attention}."
        inside = {name[len(prefix) :]: function for name, function in stand_ins.items() if name.startswith(prefix)}
        attended = parts[layer.attention](normed, tp_stand_ins=inside, **named)[0]
        attended = parts[base_of(parts, names.out)].from_attention(attended)
        return attended if scattered is None else scattered.flattened(attended, self.tp_ranks)


def _same(x: Tensor) -> Tensor:
    return x
