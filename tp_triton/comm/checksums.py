"""Reading a tensor on the host so that the ranks can compare it, which a CUDA graph capture does not allow."""

import zlib

import torch
from torch import Tensor

from tp_triton.kernels.device import capturing


def refuse_capture() -> None:
    if capturing():
        raise RuntimeError("TP_TRITON_DEBUG reads tensors on the host, so it cannot be captured in a CUDA graph")


def checksum(tensor: Tensor | None) -> int | None:
    if tensor is None or not tensor.numel():
        return None
    refuse_capture()
    flat = tensor.new_empty(tensor.numel(), device="cpu")  # a copy: one element can be contiguous at any stride
    flat.view(tensor.shape).copy_(tensor.detach())
    return zlib.crc32(flat.view(torch.uint8).numpy().data)
