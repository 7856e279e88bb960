"""Refuses a parameter that is not ours and works on a sequence slice. Nothing would sum its gradient over the ranks."""

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from tp_triton import private

# The autograd nodes at which a slice is made: our ops', also while Dynamo traces them. Dropout only passes one on.
_OURS = ("_LayerBackward", "_LinearMapBackward", "_SumTogetherBackward", "ApplyTemplateBackward")


def refuse_foreign_parameters(x: Tensor, what: str) -> None:
    """Follows the slice `x` back through autograd's graph, as far as the layers that made it."""
    nodes: list[Any] = [x.grad_fn]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is None or node in seen or _makes_slices(node):
            continue
        seen.add(node)
        if _is_leaf(node, nn.Parameter):
            raise ValueError(
                f"the sequence slice that is given to {what} was computed from a parameter of shape "
                f"{list(node.variable.shape)}, which would get only this rank's tokens' gradient. For a norm, use "
                "tp.LayerNorm or tp.RMSNorm with sequence_parallel=True. Put any other module before tp.split_sequence "
                "or after tp.gather_sequence."
            )
        nodes += _parents(node, x)


def _makes_slices(node: Any) -> bool:
    return type(node).__name__ in _OURS and getattr(getattr(node, "call", None), "op", None) != "dropout"


def _parents(node: Any, x: Tensor) -> list[Any]:
    """A compiled graph is one node, with our layers inside. Unless it was given a slice, it made this one itself."""
    if type(node).__name__ != "CompiledFunctionBackward":
        return [parent for parent, _ in node.next_functions]
    edges = [edge for edge in node.next_functions if edge[0] and not _is_leaf(edge[0], DTensor)]
    shapes = [private.result_shape(*edge)[:-1] for edge in edges if not _is_leaf(edge[0], nn.Parameter)]
    return [parent for parent, _ in edges] if x.shape[:-1] in shapes else []


def _is_leaf(node: Any, kind: type) -> bool:
    return isinstance(getattr(node, "variable", None), kind)
