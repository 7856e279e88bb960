"""What a machine has found out about each kernel: measured at its first use, stored, and held for the process.

`checked` and `race` say how a kernel is measured. This file says when, and keeps the answers.
"""

import hashlib
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path

import torch

from tp_triton import trace
from tp_triton.kernels import launcher
from tp_triton.kernels.device import capturing
from tp_triton.schedule import tables
from tp_triton.schedule.tables import Finding

# If true, our kernels run unmeasured. For the kernels' own tests, which a fallback would let pass, and the stub driver.
TRUSTING = False


def finding(name: str, variant: Hashable, measure: Callable[[Finding | None], Finding]) -> Finding | None:
    """What is known of a kernel, or None if nothing is and a graph is being captured.

    `name` is for people, and `variant` is all else that sets the kernel apart. `measure` is given what the table has,
    and returns that if it has nothing to add. A process gets one answer for good, since checkpointing recomputes.
    """
    held = _held(loaded := tables.loaded())
    if (name, variant) in held:
        return held[name, variant]
    key = f"{name}|{hashlib.sha256(f'{_build()}{variant}'.encode()).hexdigest()[:12]}"
    found = stored = loaded.finding(key)
    if not capturing() and not (stored and stored.fault):
        launcher.unrepeatable()
        with trace.rehearsal(False):
            found = measure(stored)
        if found is not stored:
            found = tables.remember_finding(key, found)
    held[name, variant] = found
    if found and found.fault:
        warnings.warn(
            f"tp-triton's kernel {name} gives wrong results on this machine ({found.fault}), so PyTorch runs in its "
            f"place. Please report it. To have it checked again, delete {tables.user_path()}.",
            stacklevel=2,
        )
    return found


def faults() -> list[str]:
    """The kernels that this process has needed and must not use, each with what is wrong with it."""
    return [f"{name}: {found.fault}" for (name, _), found in _held(tables.loaded()).items() if found and found.fault]


@cache
def _held(loaded: tables.Tables) -> dict[tuple[str, Hashable], Finding | None]:
    return {}


@cache
def _build() -> str:
    """A finding holds for one source of our kernels, and one build of PyTorch, which brings cuBLAS with it."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(launcher.__file__).parent.glob("*.py")))
    return f"{hashlib.sha256(sources).hexdigest()} {torch.__version__}"
