"""What a small dense model computes, for its sharded copies to be held to."""

import copy
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tp_triton.models import families
from tp_triton.models.recognition import inputs
from tp_triton.models.runtime.loss import Logits
from tp_triton.models.verification.compare import loss_step, own_generators, step, tensors_of
from tp_triton.models.verification.ranks import Ranks
from tp_triton.ops.dropout import default_generator


class Check(NamedTuple):
    what: str
    run: Callable[[Any], dict[str, Tensor]]
    expected: dict[str, Tensor] | None  # None where it is random, so that the ranks only have to agree


class Baseline:
    """Raises if the dense model cannot take a step. Any other check that it cannot run itself is left out."""

    def __init__(self, dense: Any, ranks: Ranks) -> None:
        self.dense, self.ranks, self.checks = dense, ranks, list[Check]()
        self.ran: set[int] = set()  # the ids of the modules that the steps call
        hooks = [module.register_forward_pre_hook(lambda m, _: self.ran.add(id(m))) for module in dense.modules()]
        try:
            self.inputs = self._add_step("")
            for name, module in dense.named_modules():  # such as a vision tower
                if families.is_pretrained(module) and not any(id(inner) in self.ran for inner in module.modules()):
                    self._attempt(partial(self._add_step, name))
        finally:
            for hook in hooks:
                hook.remove()
        self._attempt(partial(self._add, "the attention weights", partial(_attentions, self.inputs)))
        if dense.can_generate():
            self._attempt(partial(self._add, "generate()", partial(_generate, self.inputs)))
        self.random = True  # unless it can be seen not to be
        self._attempt(self._add_training)

    def _attempt(self, add: Callable[[], Any]) -> None:
        ran = set(self.ran)
        try:
            add()
        except Exception:  # the model's own code, which need not support this
            self.ran &= ran

    def _add(self, what: str, run: Callable[[Any], dict[str, Tensor]]) -> None:
        expected = run(self.dense)
        if not expected or any(value.isnan().any() for value in expected.values()):
            raise ValueError("the dense model's result is empty, or not a number")
        self.checks.append(Check(what, run, expected))

    def _add_step(self, name: str) -> dict[str, Tensor]:
        failure: Exception = ValueError("it takes neither tokens, images nor speech")
        for candidate in inputs.candidates(self.dense.get_submodule(name)):
            given, ran = {key: value.to(self.ranks.device) for key, value in candidate.items()}, set(self.ran)
            try:
                self._add(f"a step of {name or 'the model'}", partial(_step, name, given))
                return given
            except Exception as error:
                failure = error
                self.ran &= ran
        raise failure

    def _add_training(self) -> None:
        def states() -> list[Any]:
            own = [default_generator(each).get_state().tolist() for each in (self.ranks.device, torch.device("cpu"))]
            return [*own, np.random.get_state(legacy=False)["state"]["pos"]]

        before, expected = states(), _training(self.inputs, copy.deepcopy(self.dense))
        self.random = states() != before

        def seeded_apart(model: Any) -> dict[str, Tensor]:
            with own_generators(self.ranks.device, 1 + self.ranks.rank):
                return _training(self.inputs, model)

        self.checks.append(Check("training mode", seeded_apart, None if self.random else expected))

    def loss(self) -> Check:
        run = partial(loss_step, (), self.inputs | {"labels": self.inputs["input_ids"].flip(-1)})
        return Check("the loss", run, run(self.dense))

    @torch.no_grad()
    def logits(self) -> Logits | None:
        """What the model does to its head's output, seen on values that are large enough for any cap to show."""
        given: list[Tensor] = []

        def large(_: Any, __: Any, y: Tensor) -> Tensor:
            given.append(torch.linspace(-200, 200, y.numel(), device=y.device).view_as(y))
            return given[0].clone()

        with self.dense.get_output_embeddings().register_forward_hook(large):
            found = self.dense(**self.inputs).logits
        config = self.dense.config.get_text_config()
        lists = (families.MULTIPLIERS, families.DIVISORS, families.SOFTCAPS)
        for names in product(*[[*(key for key in keys if getattr(config, key, None)), None] for keys in lists]):
            multiplier, divisor, cap = Logits(*names).values(self.dense.config)
            y = given[0] * (multiplier or 1) / (divisor or 1)
            if y.shape == found.shape and torch.allclose(found, torch.tanh(y / cap) * cap if cap else y, 1e-5, 1e-5):
                return Logits(*names)
        return None


def _step(name: str, given: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    return step(model.get_submodule(name), (), given)


@torch.no_grad()
def _attentions(given: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    before = model.config._attn_implementation
    model.set_attn_implementation("eager")
    try:
        return tensors_of(model(**given, output_attentions=True, output_hidden_states=True))
    finally:
        model.set_attn_implementation(before)


def _generate(given: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    """Through the cache, and for as many steps on every rank."""
    prompt = {key: given[key][:1] for key in (model.main_input_name, "attention_mask") if key in given}
    result = families.import_transformers().GenerationMixin.generate(
        model, **prompt, min_new_tokens=2, max_new_tokens=2, do_sample=False, num_beams=1, disable_compile=True,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return tensors_of(result.logits, "logits")


@torch.no_grad()
def _training(given: dict[str, Tensor], model: Any) -> dict[str, Tensor]:
    try:
        return tensors_of(model.train()(**given))
    finally:
        model.eval()
