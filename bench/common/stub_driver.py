"""The real launch path with no GPU: Triton compiles for an H100, and its own launchers call a stub of CUDA's driver.

CPU tensors stand for the card's, and nothing is computed. The process is good for nothing else afterwards.
"""

import ctypes
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia.driver import CudaDriver
from triton.runtime import driver

from tp_triton.compute import backend, first_use
from tp_triton.kernels import device
from tp_triton.kernels.offline import CARDS

STREAM = 7
_HOOK = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint32), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
_kernels: dict[int, tuple[str, list[int]]] = {}  # by handle, the name and each parameter's bytes


class DriverCall(NamedTuple):
    """What `cuLaunchKernelEx` was given."""

    name: str
    function: int
    config: tuple[int, ...]  # the grid, the block and its shared memory
    stream: int
    parameters: list[bytes]


def _loaded(module: int, function: int, name: str, files: dict[str, str], _: str) -> None:
    head = Path(files[f"{name}.ptx"]).read_text().partition(".entry")[2].partition(")")[0]
    parameters = re.findall(r"\.param[^,]*?\.[a-z](\d+) [^,\[]*(?:\[(\d+)\])?", head)
    _kernels[function] = name, [int(bits) // 8 * int(count or 1) for bits, count in parameters]


@cache
def install() -> Any:
    """Call it before the first launch, in a process with no interpreter and no CUDA context."""
    if torch.cuda.is_available():  # asked first, or PyTorch would ask the stub
        raise RuntimeError('the stub cannot stand beside a real driver: set CUDA_VISIBLE_DEVICES=""')
    folder = tempfile.TemporaryDirectory()
    path, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_name("stub_cuda.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", path], check=True)
    library: Any = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.folder = folder  # Triton links its launchers against the file
    triton.knobs.nvidia.libcuda_path = folder.name
    triton.knobs.runtime.kernel_load_end_hook.add(_loaded)
    cuda = CudaDriver()
    cuda.get_current_device, cuda.get_current_stream = lambda: 0, lambda index: STREAM
    cuda.get_device_capability = lambda index: (9, 0)
    driver.set_active(cuda)
    backend.ON_CPU, device.INTERPRETER = backend.TRITON, CARDS["sm90"]
    first_use.TRUSTING = True  # or every kernel would be found wrong, since none runs
    return library


@contextmanager
def watching() -> Iterator[list[DriverCall]]:
    calls: list[DriverCall] = []

    def on_launch(config: Any, function: int, parameters: Any) -> None:
        name, sizes = _kernels[function]
        values = [ctypes.string_at(parameters[place], size) for place, size in enumerate(sizes)]
        calls.append(DriverCall(name, function, tuple(config[:7]), config[8], values))

    slot, hook = ctypes.c_void_p.in_dll(install(), "on_launch"), _HOOK(on_launch)
    slot.value = ctypes.cast(hook, ctypes.c_void_p).value
    try:
        yield calls
    finally:
        slot.value = None
