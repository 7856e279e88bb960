"""One GEMM under one configuration: running it, and judging what it wrote."""

from typing import NamedTuple

import torch
from torch import Tensor

from tp_triton.compute import cublas, fallback, grouped, grouped_torch, race
from tp_triton.compute.operands import WEIGHTS, Gemm
from tp_triton.kernels.config import Config, Problem, cdiv
from tp_triton.kernels.device import card_of
from tp_triton.kernels.grouped import Grouped, launch_grouped
from tp_triton.verification import rounding

WRONG = "wrong result: "
_PIECE = 2**24  # elements that are compared at a time, since in float64 a vocabulary head's would fill the card


class Trial(NamedTuple):
    """What the search hands to its timer. No `config` means cuBLAS or PyTorch's grouped GEMM, as a layer runs it."""

    gemm: Gemm | Grouped
    config: Config | None
    sms: int

    @property
    def problem(self) -> Problem:
        return self.gemm.problem

    @property
    def has_rival(self) -> bool:
        """Experts that the host loops over are none: they wait for the device."""
        return not isinstance(self.gemm, Grouped) or grouped_torch.has_kernel(self.gemm)

    def __call__(self) -> None:
        if isinstance(self.gemm, Grouped):
            launch_grouped(self.gemm, self.config, self.sms) if self.config else grouped_torch.grouped(self.gemm)
        elif self.config is None:
            cublas.matmul(self.gemm, card_of(self.gemm.a.device).sms)
        else:
            race.launch(self.gemm, self.config, self.sms)


def with_random_data(gemm: Gemm | Grouped, device: torch.device) -> Gemm | Grouped:
    """Products have unit variance, which is where the activations bend."""
    if isinstance(gemm, Grouped):
        return grouped.sample(gemm, device)

    def random(name: str, like: Tensor) -> Tensor:
        room = max(size * stride for size, stride in zip(like.shape, like.stride()))  # with the last row's padding
        tensor = torch.empty(room, dtype=like.dtype, device=device).as_strided(like.shape, like.stride())
        return tensor.normal_(std=like.shape[0] ** -0.5 if name in WEIGHTS else 1.0)

    return gemm.map(random)


def bytes_needed(gemm: Gemm | Grouped) -> int:
    """To judge it: each tensor, its wider copy, PyTorch's results, and the temporaries of epilogue and comparison."""
    if isinstance(gemm, Grouped):  # PyTorch's has each pick's rows in order, and their product
        return (
            4 * sum(tensor.nbytes for tensor in gemm.tensors().values())
            + 16 * len(gemm.groups.order) * sum(gemm.stack.shape[1:])
            + 32 * _PIECE
        )
    temporaries = 8 * gemm.out.nbytes * (gemm.epilogue.name != "none") + 32 * min(gemm.out.numel(), _PIECE)
    return 4 * sum(tensor.nbytes for tensor in gemm.tensors().values()) + temporaries


class Judge:
    """Holds trials of one GEMM to the accuracy rule. fp32 is exact enough for 16-bit operands, and fast on any card."""

    def __init__(self, gemm: Gemm | Grouped) -> None:
        wide = torch.float32 if gemm.a.itemsize == 2 else torch.float64
        self.exact = self._results(gemm.map(lambda _, tensor: tensor.to(wide, copy=True)))
        self.plain = {name: tensor.clone() for name, tensor in self._results(gemm).items()}

    @staticmethod
    def _results(gemm: Gemm | Grouped, run: Trial | None = None) -> dict[str, Tensor]:
        """What `run` writes, or else plain PyTorch."""
        results = gemm.results()
        for tensor in results.values():
            tensor.fill_(torch.nan)  # or what a kernel leaves unwritten would hold the last one's answer
        if run:
            run()
        elif isinstance(gemm, Grouped):
            grouped_torch.grouped(gemm)
        else:
            fallback.matmul(*gemm[:5], gemm.joined)
        return results

    def fault(self, trial: Trial) -> str | None:
        faults = []
        for name, ours in self._results(trial.gemm, trial).items():
            count = min(len(ours), cdiv(ours.numel(), _PIECE))
            pieces = zip(*(tensor.tensor_split(count) for tensor in (ours, self.plain[name], self.exact[name])))
            verdicts = (rounding.judge(mine, plain, exact, trial.gemm.a.dtype) for mine, plain, exact in pieces)
            if failed := next((verdict for verdict in verdicts if not verdict.passed), None):
                faults.append(f"{name} is off by {failed.ours:.2g}, past {failed.limit:.2g}")
        return WRONG + "; ".join(faults) if faults else None
