"""transformers' caches at fixed addresses, for a step that is replayed. Importing this imports transformers.

A dynamic cache is moved into a *bucket*: buffers with room for some more tokens. The step is given a cache of those
whole buffers, with a mask. The caller's cache stays the object that it was, and shows the filled part.
"""

from collections.abc import Callable
from functools import cache as memoised
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticCache,
    StaticLayer,
)

from tp_triton.kernels.config import cdiv

MASK = "attention_mask"
ROOM = 256  # tokens that a new bucket has free at least, or half as many as it holds
_ALIGNMENT = 16  # attention would otherwise pad the mask, in every layer
LAYERS = {DynamicCache: (DynamicLayer, DynamicSlidingWindowLayer), StaticCache: (StaticLayer,)}
Step = Callable[..., Any]


def name_among(arguments: dict[str, Any]) -> str | None:
    """The keyword that holds a cache. It differs between transformers' releases."""
    return next((name for name, value in arguments.items() if isinstance(value, Cache)), None)


def obstacle(cache: Any, config: Any) -> str | None:
    if cache.offloading:
        return "the cache is offloaded"
    for layer in cache.layers:
        if type(layer) not in LAYERS[type(cache)]:
            return f"the cache has a {type(layer).__name__}"
        if not layer.is_initialized or layer.keys.dim() != 4 or getattr(layer, "record_past", False):
            return "a layer of the cache is unused, or records its past"
    windows = {layer.sliding_window for layer in cache.layers if layer.is_sliding}
    if len(windows) > 1 or (windows and getattr(config, "attention_chunk_size", None)):
        return "the layers attend in chunks, or in windows of several sizes"
    if type(cache) is DynamicCache and len({layer.get_seq_length() for layer in cache.layers}) != 1:
        return "the cache's layers differ in length"
    return None


class Fixed:
    """A static cache, which has fixed addresses already, and counts its tokens on the device."""

    own_arguments: tuple[str, ...] = ()

    def __init__(self, cache: Any, name: str) -> None:
        self.cache, self.name = cache, name
        self._counts = [layer.cumulative_length for layer in cache.layers]
        self._start = [count.clone() for count in self._counts]

    def open(self, arguments: dict[str, Any]) -> None:
        pass

    def is_full(self) -> bool:
        return False

    def takes(self, arguments: dict[str, Any]) -> bool:
        return True

    def load(self, arguments: dict[str, Any]) -> None:
        pass

    def arguments(self) -> dict[str, Any]:
        return {self.name: self.cache}

    def peek(self, step: Step, arguments: dict[str, Any]) -> Any:
        self.rewind()
        try:
            return step(**arguments)
        finally:
            self.rewind()

    def rewind(self) -> None:
        """To where it was before the trial steps, whose keys the next step overwrites."""
        for count, start in zip(self._counts, self._start):
            count.copy_(start)

    def advance(self) -> None:
        pass

    def close(self) -> None:
        pass


class Bucket:
    """A dynamic cache's keys and values, with room to grow."""

    own_arguments: tuple[str, ...] = (MASK,)

    def __init__(self, cache: Any, name: str, most: int) -> None:
        """`most` is the length at which generation ends at the latest."""
        self.cache, self.name, self.length = cache, name, cache.get_seq_length()
        self.capacity = cdiv(min(self.length + max(ROOM, self.length // 2), most), _ALIGNMENT) * _ALIGNMENT
        self.layers: list[_Buffers] = []
        self.written = False  # by others than the step, as beam search does
        self.peeking = False

    def open(self, arguments: dict[str, Any]) -> None:
        """One layer at a time, so that the cache is never held twice."""
        ids = arguments["input_ids"]
        self.position = ids.new_zeros((), dtype=torch.long)
        self.mask = ids.new_zeros((len(ids), self.capacity), dtype=torch.long)
        for layer in self.cache.layers:
            self.layers.append(buffers := _Buffers(self, layer))
            buffers.fill(layer.keys, layer.values)
            vars(layer).update(keys=None, values=None, tp_buffers=buffers)
            vars(layer).pop("cumulative_length", None)
            kind: Any = type(layer)
            layer.__class__ = _showing(kind)
        self._whole = _Whole(layers=list(self.layers))

    def is_full(self) -> bool:
        return self.length >= self.capacity

    def takes(self, arguments: dict[str, Any]) -> bool:
        """Whether the next step can be replayed. It first moves in what others have written to the cache."""
        if self.written:
            layers = list(zip(self.cache.layers, self.layers))
            if not all(buffers.fits(layer) for layer, buffers in layers):
                return False
            for layer, buffers in layers:
                buffers.fill(layer.keys, layer.values)
                vars(layer).update(keys=None, values=None)
                vars(layer).pop("cumulative_length", None)
            self.written = False
        mask = arguments.get(MASK)
        return mask is None or (isinstance(mask, Tensor) and mask.shape == (len(self.mask), self.length + 1))

    def load(self, arguments: dict[str, Any]) -> None:
        self.position.fill_(self.length)
        filled, mask = self.mask[:, : self.length + 1], arguments.get(MASK)
        filled.fill_(1) if mask is None else filled.copy_(mask)

    def arguments(self) -> dict[str, Any]:
        """Part of the step. The mask of any ring follows that of the whole bucket, as `get_mask_sizes` has it."""
        mask, size = self.mask, min(buffers.size for buffers in self.layers)
        if size < self.capacity:
            places = self.position - (self.position - torch.arange(size, device=mask.device)) % size
            mask = torch.cat([mask, mask.index_select(1, places.clamp(min=0)) * (places >= 0)], 1)
        return {self.name: self._whole, MASK: mask}

    def peek(self, step: Step, arguments: dict[str, Any]) -> Any:
        """The step as it runs on a dynamic cache, which keeps nothing of it."""
        self.peeking = True
        try:
            return step(**arguments)
        finally:
            self.peeking = False

    def rewind(self) -> None:
        pass

    def advance(self) -> None:
        self.length += 1

    def close(self) -> None:
        for layer in self.cache.layers:
            if "tp_buffers" in vars(layer):
                plain = _plain(layer)
                layer.__class__, layer.__dict__ = type(plain), vars(plain)
        self.layers.clear()
        vars(self).pop("_whole", None)


class _Buffers(StaticLayer):
    """One layer's part of a bucket. If its window is smaller than the bucket, it is a ring of that size."""

    def __init__(self, bucket: Bucket, layer: Any) -> None:
        self.bucket, self.is_sliding, self.is_initialized = bucket, layer.is_sliding, True
        self.window = layer.sliding_window if layer.is_sliding else bucket.capacity + 1
        self.size = self.max_cache_len = min(self.window, bucket.capacity)
        self.is_ring = self.size < bucket.capacity
        # Zeros, since a masked NaN would still spread.
        self.keys, self.values = (
            x.new_zeros((*x.shape[:2], self.size, x.shape[3])) for x in (layer.keys, layer.values)
        )

    def _held(self) -> range:
        """The positions that the dynamic layer would hold."""
        return range(max(0, self.bucket.length - self.window + 1), self.bucket.length)

    def _slots(self, device: torch.device) -> Tensor:
        return torch.arange(self._held().start, self._held().stop, device=device) % self.size

    def filled(self, name: str) -> Tensor:
        buffer, held = getattr(self, name), self._held()
        if self.is_ring:
            return buffer.index_select(2, self._slots(buffer.device))
        return buffer[:, :, held.start : held.stop]

    def fits(self, layer: Any) -> bool:
        pairs: Any = (layer.keys, self.keys), (layer.values, self.values)
        return layer.get_seq_length() == self.bucket.length and all(
            x is not None and (x.shape, x.dtype) == ((*own.shape[:2], len(self._held()), own.shape[3]), own.dtype)
            for x, own in pairs
        )

    def fill(self, keys: Tensor, values: Tensor) -> None:
        for name, x in (("keys", keys), ("values", values)):
            if self.is_ring:
                getattr(self, name).index_copy_(2, self._slots(x.device), x)
            else:
                self.filled(name).copy_(x)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        slot = (self.bucket.position % self.size if self.is_ring else self.bucket.position).view(1)
        pairs: Any = (self.keys, key_states), (self.values, value_states)
        return tuple(buffer.index_copy_(2, slot, x.to(buffer.dtype)) for buffer, x in pairs)

    def get_seq_length(self) -> Any:
        """On the device, so that no code can fix it in a graph."""
        return self.bucket.position

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.size, self.bucket.capacity if self.is_ring else 0


class _Whole(Cache):
    def get_query_offset(self, layer_idx: int = 0) -> Any:
        """To a mask, the query of a ring comes at its end, so that the whole ring is in its window."""
        layer: Any = self.layers[layer_idx]
        return layer.bucket.capacity + layer.size - 1 if layer.is_ring else layer.bucket.position


def _plain(layer: Any) -> Any:
    """The dynamic layer that one of `_showing` stands for."""
    plain: Any = object.__new__(type(layer).__bases__[0])
    vars(plain).update(vars(layer), keys=layer.keys, values=layer.values)
    del plain.tp_buffers
    if layer.is_sliding:
        plain.cumulative_length = layer.cumulative_length
    return plain


@memoised
def _showing(kind: Any) -> Any:
    """A dynamic layer whose tensors are in a bucket. Its own methods still work, and mark the bucket as `written`."""

    def shown(name: str, read: Callable[[Any], Any]) -> property:
        def get(layer: Any) -> Any:
            own = vars(layer).get(name)
            return read(layer.tp_buffers) if own is None and layer.is_initialized else own

        def put(layer: Any, value: Any) -> None:
            vars(layer)[name], layer.tp_buffers.bucket.written = value, True

        return property(get, put)

    def update(layer: Any, *args: Any, **kwargs: Any) -> Any:
        return kind.update(_plain(layer) if layer.tp_buffers.bucket.peeking else layer, *args, **kwargs)

    def reduce(layer: Any, protocol: int) -> Any:
        """A copy is an ordinary layer."""
        return object.__new__, (kind,), vars(_plain(layer))

    members = {
        "keys": shown("keys", lambda buffers: buffers.filled("keys")),
        "values": shown("values", lambda buffers: buffers.filled("values")),
        "update": update,
        "__reduce_ex__": reduce,
        "_layer_type": None,  # or transformers would register this class for that type
    }
    if kind.is_sliding:
        members["cumulative_length"] = shown("cumulative_length", lambda buffers: buffers.bucket.length)
    return type(kind.__name__, (kind,), members)
