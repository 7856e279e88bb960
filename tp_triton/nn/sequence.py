"""Into and out of sequence parallelism, where each rank holds a contiguous slice of dim -2, in rank order."""

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from tp_triton.comm.groups import locate
from tp_triton.ops import pairs
from tp_triton.ops.checks import check_sequence, check_tensor
from tp_triton.ops.inputs import SLICE, compare_gradient, compare_inputs


def split_sequence(x: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """This rank's slice of the sequence, for layers with `sequence_parallel=True`. Backward gathers the gradient.

    Args:
        x: `[..., sequence, features]`, the same on every rank. The sequence must divide by the number of ranks.
        mesh: The one-dimensional mesh of the ranks, or None for one device.
    """
    group, ranks, _ = locate(mesh)
    _check(x)
    check_sequence(x.shape[-2], ranks)
    compare_inputs(None, group, "split_sequence", {"the input": x})
    return pairs.split(x, group, -2)


def gather_sequence(x: Tensor, mesh: DeviceMesh | None) -> Tensor:
    """The whole sequence, for work that every rank then does alike. Backward keeps a slice of the gradient.

    Args:
        x: This rank's slice, `[..., sequence / ranks, features]`.
        mesh: The one-dimensional mesh of the ranks, or None for one device.
    """
    group, ranks, _ = locate(mesh)
    _check(x)
    looked = compare_inputs(None, group, "gather_sequence", {"the input": x}, SLICE)
    y = pairs.gather(x, group, -2, x.shape[-2] * ranks)
    return compare_gradient(None, group, "gather_sequence", y) if looked else y


def _check(x: Tensor) -> None:
    check_tensor("the input", x)
    if x.dim() < 2:
        raise ValueError(f"a sequence is [..., sequence, features], not shape {list(x.shape)}")
