"""Each rank's generators have a seed of their own, as under torchrun, and yet a test's data are the same on all ranks.

What a test draws by itself, such as an input or a dense layer's weights, comes from one more generator, which all
ranks seed alike. What is drawn inside tp-triton, or inside a call of any module, comes from the rank's own. A test that
calls `torch.manual_seed` takes charge, and from then on everything follows its seed.
"""

import random
import sys
import traceback
import warnings
from functools import partial

import numpy as np
import torch

_SEEDS = range(7000, 7100)  # by rank
# `randn`, `rand`, `randint`, their `_like` forms and `nn.init` all end in these.
_OPS = ("normal_", "uniform_", "random_.from", "randperm.generator_out")
# The dense reference layers, and our wrappers of peft's methods, draw for their caller.
_PASSING_ON = ("tp_triton.verification.reference", "tp_triton.integrations.patches", "tp_triton.integrations.peft")


def seed_generators(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


def _drawn_by_the_test():
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        in_product = module.startswith("tp_triton.") and module not in _PASSING_ON
        if module == "tp_triton.nn.initialisers" and "whole" not in frame.f_locals:  # it passes a dense tensor on
            continue
        if in_product or frame.f_code.co_name in ("forward", "_call_impl", "compile_wrapper"):
            return False
    return torch.initial_seed() in _SEEDS


class CommonData:
    """It wraps the dispatcher's kernels, where neither the compiler nor DTensor can see it."""

    def __init__(self, device):
        self.library = torch.library.Library("aten", "IMPL")
        self.generators = {kind: torch.Generator(kind) for kind in ("cpu", device)}
        for kind, generator in self.generators.items():
            for op in _OPS:
                kernel = torch.library.get_kernel(f"aten::{op}", kind.upper())
                with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
                    self.library.impl(op, partial(self._draw, kernel, generator), kind.upper(), with_keyset=True)

    @staticmethod
    def _draw(kernel, common, keys, *args, generator=None, **keywords):
        if generator is None and _drawn_by_the_test():
            generator = common
        return kernel.call_boxed(keys, *args, generator=generator, **keywords)

    def restart(self, rank):
        seed_generators(_SEEDS[rank])
        for generator in self.generators.values():
            generator.manual_seed(0)
