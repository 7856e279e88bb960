"""A model's own attention module, on this rank's heads: recognising it, sharding its projections, and running it."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import Parameter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import Node

from tp_triton.models import compat, hints, linear, randomness, replicated
from tp_triton.models.compat import records_attentions
from tp_triton.models.linear import features_of
from tp_triton.models.norms import WideNorm, norm_kind
from tp_triton.models.plan import COUNTS, Attention, find, join, part_of
from tp_triton.models.replicated import HeadSlice
from tp_triton.models.roles import Role, View, forward_with, overrides
from tp_triton.models.rotary import Rewritten, rewrite
from tp_triton.models.surgery import Surgery
from tp_triton.models.tracing import arguments_of, attributes_read, rates_of, trace, upstream
from tp_triton.nn.base import check_sizes
from tp_triton.nn.fusion import Decision, Part, fuses_unless, obstacle
from tp_triton.nn.heads import Heads, HeadsIn, HeadsOut
from tp_triton.nn.linear import project
from tp_triton.ops import pairs
from tp_triton.sharding import Split, span

_SHARDS = "tp_triton_shards"  # on attention's input: pairs of a projection and its result, computed together


# Recognising it


def styles_of(model: nn.Module, name: str) -> list[Attention]:
    """What the module may be, the likeliest first."""
    module: Any = model.get_submodule(name)

    def features(key: str) -> Any:
        return features_of(part_of(model, join(name, key)))

    qkv = next((keys for keys in hints.PROJECTIONS if all(map(features, keys))), None)
    out = qkv and next((key for key in hints.OUTS if features(key)), None)
    if not (qkv and out):
        return []
    widths, width, usual = [features(key)[1] for key in qkv], features(out)[0], qkv[-1] in hints.INTERLEAVED
    latent = hints.LATENT if features(hints.LATENT) else None
    sizes = [key for key in hints.HEAD_DIMS[:: -1 if latent else 1] if type(getattr(module, key, None)) is int]
    numbers = [value for key, value in vars(module).items() if counts_heads(key, value)]
    size = getattr(module, sizes[0]) if sizes else width // max(numbers) if numbers else 0
    if not size or (found := head_counts(widths, width, size, usual)) is None or (len(qkv) == 1 and found[1] == 1):
        return []
    others = tuple(key for key in hints.BEFORE_LATENT if latent and isinstance(part_of(module, key), nn.Module))
    gates = tuple(key for key in hints.GATES if features(key))
    style = Attention(
        qkv, out, sizes[0] if sizes else None, usual, _counts(module, *found, width), _dropout(module),
        others=others, gates=gates, latent=latent,
    )  # fmt: skip
    if not (styles := _with_parameters(module, style, size, *found)):
        return []
    if biases := tuple(key for key in arguments_of(module) if key in hints.BIASES):
        styles += [replace(each, biases=biases) for each in styles]
    if len(qkv) < 3 and not latent:
        styles += [replace(each, interleaved=not usual) for each in styles]
    if "width" in style.counts.values():  # which may be the input's
        narrower = {key: meaning for key, meaning in style.counts.items() if meaning != "width"}
        styles += [replace(each, counts=narrower) for each in styles]
    return styles


def _counts(module: Any, count: int, kv_count: int, width: int) -> dict[str, str]:
    read, values = attributes_read(module), dict(vars(module))
    values |= {".".join(path): part_of(module, ".".join(path)) for path in sorted(read) if path[:-1] == ("config",)}
    found = {}
    for key, value in values.items():
        if key in hints.GROUP_COUNTS:
            found[key] = "groups"
        elif counts_heads(key, value) and value in (count, kv_count):
            found[key] = "kv_heads" if value != count or "kv" in key or "key" in key else "heads"
        elif key in hints.WIDTHS and value == width and (key,) in read:
            found[key] = "width"
    return found


def _dropout(module: Any) -> tuple[str, ...]:
    """A rank's own draws end at the output projection, so any rate may be listed, and only a module must be right."""
    modules = [key for key in hints.WEIGHT_DROPOUTS if type(part_of(module, key)) is nn.Dropout]
    read = attributes_read(module)
    return *modules, *rates_of(module), *sorted(".".join(p) for p in read if p[:-1] == ("config",) and "drop" in p[1])


def _with_parameters(module: Any, style: Attention, size: int, count: int, kv_count: int) -> list[Attention]:
    """Empty if the module has parameters of no kind that a plan can name."""
    taken = (*style.qkv, style.out, *style.gates, style.latent, *style.others)
    kinds: dict[str, list[str]] = {"head_norms": [], "wide_norms": [], "per_head": []}
    for key, part in (*module.named_children(), *module.named_parameters(recurse=False)):
        own = isinstance(part, nn.Module)
        shapes = {tuple(p.shape) for p in (part.parameters() if own else [part])}
        if key in taken or not shapes:
            continue
        if own and (list(part.children()) or features_of(part)):
            return []
        if own and shapes == {(size,)}:
            kinds["head_norms"].append(key)
        elif own and shapes in ({(count * size,)}, {(kv_count * size,)}):
            kinds["wide_norms"].append(key)
        elif all(count in shape or kv_count in shape for shape in shapes):
            kinds["per_head"].append(key)
        else:
            return []
    found: Any = {kind: tuple(keys) for kind, keys in kinds.items()}
    return [replace(style, **found)]


def head_counts(widths: list[int], width: int, size: int, interleaved: bool) -> tuple[int, int] | None:
    """Query and KV heads, from the projections' outputs and the output projection's inputs. None if they don't fit.

    With three layers, `size` is that of K's heads. Q's may be wider, to hold a gate, and V's may differ.
    """
    if len(widths) == 3:
        kv_count = widths[1] // size
        count = kv_count * width // widths[2]
        fits = kv_count * size == widths[1] and count * widths[2] == kv_count * width and kv_count > 0
        fits = fits and widths[2] % kv_count == 0 and widths[0] % (count * size) == 0
    elif len(widths) == 2:
        count = kv_count = width // size
        fits = count * size == width and widths[0] % count == widths[1] % count == 0
        fits = fits and (interleaved or widths[1] == 2 * width)
    else:
        count, kv_count = width // size, (sum(widths) - width) // (2 * size)
        fits = count * size == width and widths == [(count + 2 * kv_count) * size]
    return (count, kv_count) if fits and count >= kv_count > 0 and count % kv_count == 0 else None


def counts_heads(key: str, value: Any) -> bool:
    """Whether an attribute looks like a number of heads."""
    return type(value) is int and "head" in key and not any(word in key for word in ("dim", "size", "width"))


# Sharding it


class HeadAssignment(NamedTuple):
    """Which heads the module sees on a rank."""

    query_count: int
    kv_count: int
    together: int  # query heads that go to one rank: those of a KV head, if one layer computes Q, K and V
    ranks: int
    rank: int

    def heads(self) -> Heads:
        if self.together == 1:
            return Heads.of(self.query_count, self.kv_count, self.ranks, self.rank)
        own = span(self.kv_count, self.ranks, self.rank)
        return Heads(own.start * self.together, own.stop * self.together, own.start, own.stop, self.together, True)

    def queries(self) -> tuple[int, ...]:
        """A rank with none computes zeros in place of the first."""
        own = self.heads()
        return tuple(range(own.q_start, own.q_stop) or range(self.together))

    def keys(self) -> tuple[int, ...]:
        """As `Heads.match` leaves them, so one may come twice."""
        own = self.heads()
        return tuple(own.match(torch.arange(own.kv_start, own.kv_stop, device="cpu"), 0).tolist()) or (0,)

    def counted(self, of_keys: bool) -> tuple[int, ...]:
        """The places, among this rank's, of the heads that it answers for. Over all ranks, each head counts once."""
        own = self.heads()
        queries = range(own.q_start, own.q_stop)
        if not of_keys:
            return tuple(range(len(queries)))
        return tuple(self.keys().index(head // own.group_size) for head in queries if head % own.group_size == 0)


def shard(surgery: Surgery, name: str, style: Attention) -> None:
    module, paths, out = surgery.get(name), [join(name, key) for key in style.qkv], join(name, style.out)
    width, widths = linear.features(surgery, out)[0], [linear.features(surgery, path)[1] for path in paths]
    size = _head_dim(surgery, name, style, width)
    if (found := head_counts(widths, width, size, style.interleaved)) is None:
        raise ValueError(
            f"{name} projects to {widths} features and back from {width}, which are not Q, K and V in heads of {size}"
        )
    count, kv_count = found
    assignment = HeadAssignment(
        count, kv_count, count // kv_count if len(paths) == 1 else 1, surgery.ranks, surgery.rank
    )
    for path, layout in zip(paths, _layouts(widths, assignment, size, style.interleaved)):
        linear.replace(surgery, path, partial(Projection, **layout))
    units = count // assignment.together
    row = linear.replace(surgery, out, partial(OutProjection, units, width // units), row=True)
    for gate in (join(name, key) for key in style.gates):
        if (features := linear.features(surgery, gate)[1]) % count:
            raise ValueError(f"{gate} has {features} outputs, which do not divide among {count} heads")
        linear.replace(surgery, gate, partial(Projection, heads=units, head_dim=features // units))
    if style.latent:
        latent = linear.features(surgery, paths[-1])[0]
        surgery.add(linear.core_name(surgery, join(name, style.latent)), SharedKey(latent, surgery.group))
    for key in style.dropout:
        if isinstance(surgery.get(join(name, key)), nn.Dropout):
            surgery.kept.add(join(name, key))
    _share_parameters(surgery, name, style, assignment, size)

    surgery.set_attributes(name, **_local_counts(name, module, style, assignment, width // count))
    known, own = compat.is_builtin(module) or surgery.is_proved(name), assignment.heads()
    narrow_width = 0
    if not known and linear.features(surgery, paths[0])[0] == width and _takes_width_from_input(module, style, count):
        narrow_width = len(assignment.queries()) * width // count
    role = ShardedAttention(
        style, HeadShare(surgery.group, count, own.q_start, own.q_stop - own.q_start, assignment.together),
        cached=0 if style.latent else len(assignment.keys()), known=known, arguments=tuple(arguments_of(module)),
        width=narrow_width, out=surgery.layers[row], with_own_seed=randomness.uncompiled(randomness.with_own_seed),
        rotary=rewrite(module) if known else None,
    )  # fmt: skip
    surgery.add(name, role)
    surgery.attentions.add(name)


def _head_dim(surgery: Surgery, name: str, style: Attention, width: int) -> int:
    size: Any = surgery.get(join(name, style.head_dim)) if isinstance(style.head_dim, str) else style.head_dim
    counts = [surgery.get(join(name, key)) for key, meaning in style.counts.items() if meaning == "heads"]
    if size is None and counts:
        check_sizes(heads=counts[0])
        size = width // counts[0]
    check_sizes(head_dim=size)
    return size


def _layouts(widths: list[int], assignment: HeadAssignment, size: int, interleaved: bool) -> list[dict[str, Any]]:
    """For each projection, `Projection`'s keywords."""
    count, kv_count = assignment.query_count, assignment.kv_count
    queries = dict(heads=count, head_dim=widths[0] // count)
    if len(widths) == 3:
        return [queries, *(dict(heads=kv_count, head_dim=w // kv_count, serves=assignment.heads()) for w in widths[1:])]
    last: dict[str, Any] = dict(heads=kv_count, head_dim=widths[-1] // kv_count)
    if not interleaved and count == kv_count:
        last = dict(heads=count, head_dim=size, parts=widths[-1] // (count * size))
    elif not interleaved:
        last["sections"] = (assignment.together * size, size, size)
    return [queries, last] if len(widths) == 2 else [last]


def _local_counts(
    name: str, module: nn.Module, style: Attention, assignment: HeadAssignment, size: int
) -> dict[str, Any]:
    """A forward that still used the total head count could split this rank's heads smaller, with no error."""
    for key, value in vars(module).items():
        whole = counts_heads(key, value) and value in (assignment.query_count, assignment.kv_count)
        if whole and key not in (*style.counts, style.head_dim):
            raise ValueError(f"{join(name, key)}={value} looks like a head count: list it in the plan's 'counts'")
    queries, keys = len(assignment.queries()), len(assignment.keys())
    local = dict(zip(COUNTS, (queries, keys, queries // keys, queries * size)))
    own: dict[str, Any] = {}
    of_config: dict[str, int] = {}
    for key, meaning in style.counts.items():
        owner, _, attribute = key.rpartition(".")
        holder = getattr(module, "config", None) if owner == "config" else None if owner else module
        if meaning not in local or not hasattr(holder, attribute):
            raise ValueError(f"'counts' must map attributes of {name} to one of {COUNTS}, not {key!r} to {meaning!r}")
        (of_config if owner else own)[attribute] = local[meaning]
    return own | {"config": LocalConfig(module.config, of_config)} if of_config else own


def _share_parameters(surgery: Surgery, name: str, style: Attention, assignment: HeadAssignment, size: int) -> None:
    """Those outside the projections. Each is replicated, and the ranks sum its gradient."""
    for path in (join(name, key) for key in style.head_norms):
        norm = surgery.get(path)
        if any(parameter.shape != (size,) for parameter in norm.parameters()):
            raise ValueError(
                f"{path} is not a norm over one head of {size} features: see 'wide_norms' and 'per_head' in "
                "docs/plans.md"
            )
        replicated.sum_gradients(surgery, path)
    for key in style.wide_norms:
        _wide_norm(surgery, join(name, key), assignment, size)
    for path in (join(name, key) for key in style.per_head):
        part = surgery.get(path)
        for inner in [key for key, _ in part.named_parameters(path)] if isinstance(part, nn.Module) else [path]:
            _per_head(surgery, inner, assignment)

    parts = (*style.qkv, style.out, *style.gates, style.latent, *style.head_norms, *style.wide_norms, *style.per_head)
    for key, _ in surgery.get(name).named_parameters():
        if not f"{key}.".startswith(tuple(f"{part}." for part in (*parts, *style.others))):
            raise ValueError(
                f"the plan does not say how attention uses {join(name, key)}: list its module in 'head_norms' if it "
                "acts on each head alike, in 'per_head' if it has an entry for each head, in 'wide_norms' if it is a "
                "norm over all heads, or in 'others' if it acts before or after the projections"
            )


def _wide_norm(surgery: Surgery, path: str, assignment: HeadAssignment, size: int) -> None:
    norm, widths = surgery.get(path), (assignment.query_count * size, assignment.kv_count * size)
    if (kind := norm_kind(norm)) is None or len(norm.weight) not in widths:
        raise ValueError(f"{path} is not a LayerNorm or an RMSNorm over all heads, which have {widths} features")
    of_keys = len(norm.weight) != widths[0]
    if surgery.group:
        for key, _ in norm.named_parameters(path):
            replicated.use_heads(
                surgery, key, HeadSlice(0, size, assignment.keys() if of_keys else assignment.queries())
            )
        whole = replicated.replicate(surgery, path)
        whole.is_leaf = True
        surgery.add(path, WideNorm(kind, HeadSlice(-1, size, assignment.counted(of_keys)), whole))


def _per_head(surgery: Surgery, path: str, assignment: HeadAssignment) -> None:
    shape, counts = surgery.get(path).shape, (assignment.query_count, assignment.kv_count)
    table = isinstance(surgery.get(path.rpartition(".")[0]), nn.Embedding)  # which has a row for each distance
    axes = [axis for axis, length in enumerate(shape) if length in counts and (axis or not table)]
    axes.sort(key=lambda axis: shape[axis] == 1)
    if not axes:
        raise ValueError(f"{path} has shape {list(shape)}, with no axis for {counts[0]} or {counts[1]} heads")
    replicated.use_heads(
        surgery, path, HeadSlice(axes[0], 1, assignment.queries() if shape[axes[0]] == counts[0] else assignment.keys())
    )


def _takes_width_from_input(module: nn.Module, style: Attention, heads: int) -> bool:
    """Whether it can and must be given an input as narrow as this rank's heads, with its projections' results.

    That is so if, as in nanoGPT, only the projections read the input's values, and its width only shapes the heads.
    """
    arguments = arguments_of(module)
    given = [name for place, name in enumerate(arguments) if not place or arguments[name].default is Parameter.empty]
    if not given or (result := trace(module, given)) is None:
        return False
    x, uses = next(iter(result.graph.nodes)), list[Node]()
    for node in x.users:
        if node.op == "call_module" and node.target in style.qkv:
            continue
        if node.target == "size" and len(node.args) > 1:
            uses += node.users if node.args[1] in (-1, 2) else ()
        elif node.target == "size" or (node.target is getattr and node.args[1] == "shape"):
            for part in node.users:
                uses += [part] if part.target is not operator.getitem else part.users if _has_width(part) else ()
        elif not (node.target is getattr and node.args[1] == "device"):
            return False

    def shapes_heads(use: Node) -> bool:
        if use.target is operator.floordiv:
            return bool(use.args[1] == heads) and "heads" in style.counts.values()
        return use.target in ("view", "reshape") and all(node.target != style.out for node in upstream(use))

    return bool(uses) and all(map(shapes_heads, uses))


def _has_width(part: Node) -> bool:
    """Whether that part of a shape `[batch, tokens, width]` includes the last."""
    index = part.args[1]
    return 2 in range(3)[index] if isinstance(index, slice) else index in (-1, 2)


# Running it


class Projection(HeadsIn):
    """Into heads, for an attention module that is not ours and knows nothing of ranks.

    It computes `parts` tensors one after another: 3 for GPT-2's Q, K and V. With `serves`, it is K or V for those
    query heads. With `sections`, a "head" is a KV head with its query heads, which have that many rows of Q, K and V.
    A rank with no heads gets one of zeros, since a module cannot view nothing as `[..., -1, head_dim]`.
    """

    def __init__(
        self,
        in_features: int,
        heads: int,
        head_dim: int,
        parts: int = 1,
        serves: Heads | None = None,
        sections: tuple[int, ...] = (),
        **options: Any,
    ) -> None:
        self.parts, self.serves, self.sections = parts, serves, sections
        used = None if serves is None or serves.kv_sharded else (serves.kv_start, serves.kv_stop)
        super().__init__(in_features, heads, head_dim, used, **options)

    def _create_linear(self, features: tuple[int, int], *rest: Any, **named: Any) -> None:
        super()._create_linear((features[0], features[1] * self.parts), *rest, **named)

    def _splits(self) -> dict[str, Split]:
        splits = super()._splits()
        if self.parts == 1:
            return {name: replace(split, sections=self.sections) for name, split in splits.items()}
        return {name: replace(split, shape=(self.parts, *split.shape), dim=1) for name, split in splits.items()}

    def _width(self) -> int:
        return super()._width() * self.parts

    def forward(self, input: Tensor) -> Tensor:
        ready = [shard for layer, shard in getattr(input, _SHARDS) if layer is self] if hasattr(input, _SHARDS) else []
        (shard,) = ready or project(input, [self])
        return self.for_attention(shard)

    def for_attention(self, shard: Tensor) -> Tensor:
        if not shard.shape[-1]:
            return F.pad(shard, (0, self.parts * self.head_dim))
        if self.sections and self.splits["weight"].sections:  # in the dense shape, its rows are already in order
            parts = shard.unflatten(-1, (-1, self.head_dim)).split(list(self.sections), -1)
            return torch.cat([part.flatten(-2) for part in parts], -1)
        if self.serves is None:
            return shard
        return self.serves.match(shard.unflatten(-1, (-1, self.head_dim)), -2).flatten(-2)


class OutProjection(HeadsOut):
    def forward(self, input: Tensor) -> Tensor:
        randomness.end_own(self)
        return super().forward(self.from_attention(input))

    def from_attention(self, attended: Tensor) -> Tensor:
        """A rank with no heads drops its head of zeros."""
        return attended[..., :0] if self.rank * self._width() >= self.in_features else attended


class HeadShare(NamedTuple):
    group: str
    heads: int  # of all ranks
    first: int  # of those that this one holds
    held: int
    together: int  # how many go to a rank together


@dataclass(eq=False)
class ShardedAttention(Role):
    """The keyword `tp_stand_ins` of its forward gives functions to call in place of some of the module's parts."""

    style: Attention
    share: HeadShare
    cached: int  # the heads of this rank's cached keys, or 0 if the cache has another layout
    known: bool  # written for transformers: it does not write to its input, and returns its weights last
    arguments: tuple[str, ...]  # the names of its forward's
    width: int  # if its forward takes the width of all heads from its input's shape: this rank's. Otherwise 0.
    out: nn.Module  # the output projection, which may be a sibling's child
    with_own_seed: Callable[..., Any]
    rotary: Rewritten | None  # if its forward calls a rotary function
    decision: Decision = field(default_factory=Decision)

    @overrides("forward")
    def forward(
        self, module: nn.Module, dense: Callable[..., Any], /, *args: Any, tp_stand_ins: Any = None, **kwargs: Any
    ) -> Any:
        style, share, given = self.style, self.share, {**dict(zip(self.arguments, args)), **kwargs}
        first = self.arguments[0] if self.arguments else "hidden_states"
        x = args[0] if args else given.get(first)
        changed: dict[str, Any] = {}
        shards: list[tuple[Projection, Tensor]] = []
        if tp_stand_ins is None and isinstance(x, Tensor):
            # One op for Q, K and V has one backward all-reduce. A projection of anything else finds no shards on it.
            if layers := self._layers_of_one_op(module, x, given):
                shards += zip(layers, project(x, layers))
                names, x = [first, *[name for name, value in given.items() if value is x]], x.view_as(x)
                changed.update({name: x for name in names})
                setattr(x, _SHARDS, shards)
            if self.width:
                tp_stand_ins = {name: partial(ready, find(module, name)(x)) for name in style.qkv}
                changed[first] = x.new_empty(()).expand(*x.shape[:-1], self.width)
        if self.rotary is not None and self.rotary.holds_for(module):
            dense = partial(self.rotary.forward, module if tp_stand_ins is None else View(module, tp_stand_ins))
        elif tp_stand_ins is not None:
            dense = forward_with(module, tp_stand_ins)
        for name in (*(("attention_mask", "mask") if self.known else ()), *style.biases):
            if isinstance(given.get(name), Tensor) and share.group:
                changed[name] = own_heads(given[name], share, name in style.biases)
        places = self.arguments or (first,)
        args = (*[changed.pop(name, value) for name, value in zip(places, args)], *args[len(places) :])
        if share.group and any([randomness.drops(module, name) for name in style.dropout]):
            out = self.with_own_seed(dense, self.out, args, kwargs | changed)
        else:
            out = dense(*args, **kwargs | changed)
        shards.clear()  # `x` may be saved for backward, and must not keep them
        if self.known and isinstance(out, tuple | list) and (given.get("output_attentions") or records_attentions()):
            return self._with_all_weights(out)
        return out

    def _with_all_weights(self, out: Any) -> Any:
        maps = [place for place, y in enumerate(out) if place and isinstance(y, Tensor) and y.dim() == 4]
        if "position_bias" in self.arguments:  # T5 returns its bias ahead of the weights, which may be None
            maps = [place for place in maps if place == len(out) - 1]
        return type(out)([all_heads(y, self.share) if [place] == maps[-1:] else y for place, y in enumerate(out)])

    def _layers_of_one_op(self, module: nn.Module, x: Tensor, given: dict[str, Any]) -> list[Any]:
        """Q, K and V, if they can be computed ahead. With gradients on, autograd catches a later write to `x`."""
        if len(self.style.qkv) == 1 or self.style.latent or not (self.known or torch.is_grad_enabled()):
            return []
        layers, reason = self.decision.about(module, self._projections)
        fused = fuses_unless("Q, K and V", reason, module, self.share.group)
        if not fused or any([layer.in_features != x.shape[-1] for layer in layers]):
            return []
        sequences = [y for y in given.values() if isinstance(y, Tensor) and y is not x and y.dim() == x.dim()]
        crosses = any([y.is_floating_point() and y.shape[-1] == x.shape[-1] for y in sequences])
        return [] if crosses else layers

    def _projections(self, module: nn.Module) -> tuple[list[Any], str | None]:
        names = self.style.qkv
        outer = [find(module, name) for name in names]
        layers = [layer.base_layer if hasattr(layer, "base_layer") else layer for layer in outer]
        parts = [Part(name, layer, (Projection,)) for name, layer in zip(names, layers)]
        parts += [Part(name, layer) for name, layer, inner in zip(names, outer, layers) if layer is not inner]
        return layers, obstacle(parts, layers[0])


def ready(result: Tensor, _: Tensor) -> Tensor:
    """Stands in for a layer whose result has been computed."""
    return result


def own_heads(mask: Tensor, share: HeadShare, flat: bool = False) -> Tensor:
    """A mask may be `[batch, heads, queries, keys]`, and may be trained. A rank with no heads takes the first's.

    A `flat` one may have the first two as one axis.
    """
    if flat and mask.dim() == 3:
        return own_heads(mask.unflatten(0, (-1, share.heads)), share).flatten(0, 1)
    if mask.dim() != 4:
        return mask
    mask = pairs.sum_gradient(mask, share.group)
    if mask.shape[1] == 1:
        return mask
    if mask.shape[1] != share.heads:
        raise ValueError(f"an attention mask of shape {list(mask.shape)} does not fit {share.heads} heads")
    return mask.narrow(1, share.first, share.held) if share.held else mask[:, : share.together]


def all_heads(weights: Tensor, share: HeadShare) -> Tensor:
    own = weights[:, : share.held].unflatten(1, (share.held // share.together, share.together))
    return pairs.gather(own, share.group, 1 - own.dim(), share.heads // share.together).flatten(1, 2)


@dataclass(eq=False)
class SharedKey(Role):
    """On latent attention's first KV layer. Each rank uses the end of its output, the rotary key, for its own heads."""

    latent: int  # the features before that, whose gradient the second KV layer sums
    group: str

    @overrides("forward")
    def forward(self, module: nn.Module, dense: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        return self.with_summed_key(dense(*args, **kwargs))

    def with_summed_key(self, y: Tensor) -> Tensor:
        if not y.requires_grad:
            return y
        return torch.cat([y[..., : self.latent], pairs.sum_gradient(y[..., self.latent :], self.group)], -1)


class LocalConfig:
    """A model's config as its attention module reads it, with this rank's head counts."""

    def __init__(self, config: Any, counts: dict[str, int]) -> None:
        vars(self).update(counts, tp_config=config)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "tp_config":  # copying must make another of this class
            raise AttributeError(name)
        return getattr(self.tp_config, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.tp_config, name, value)
