"""`check --model`: a Hugging Face model's first MLP, and then the whole model, both forward and backward.

Each rank also holds the dense model and a float64 copy of it, with their gradients.
"""

import copy
from functools import partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

import tp_triton as tp
from tp_triton.cli import outcome
from tp_triton.comm.agreement import exchange
from tp_triton.models.compat import import_transformers, is_conv1d
from tp_triton.models.io.config import class_of
from tp_triton.models.mlp import FusedMLP
from tp_triton.models.plan import DEFAULTS, Options
from tp_triton.models.roles import role_of
from tp_triton.models.small import inputs_for
from tp_triton.nn.linear import ColumnParallelLinear, RowParallelLinear
from tp_triton.trace import Trace
from tp_triton.verification import reference, rounding, runner

_SENTENCE, _NEW_TOKENS = "The three largest cities in Europe are", 4
_TRAINING_TOKENS = 128
_ORDERS = 8  # of PyTorch's sums, over which its error is taken on a batch where a result has failed


def check_model(name: str, mesh: DeviceMesh, dtype: torch.dtype, options: Options = DEFAULTS) -> dict[str, Any]:
    logging = import_transformers().logging
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # Ours goes the way of a model too large for one device, and the dense one by transformers' own.
    ours = tp.from_pretrained(name, mesh, dtype=dtype, **options._asdict())
    dense = class_of(ours.config).from_pretrained(name, dtype=dtype).to(mesh.device_type)
    exact, (tokenizer, inputs) = in_float64(dense), _inputs(name, dense)
    seen: dict[str, Tensor] = {}  # the input of each fused MLP that runs
    for key, module in ours.named_modules():
        if (role := role_of(module, FusedMLP)) and not role.style.packed:
            dense.get_submodule(f"{key}.{role.style.first}").register_forward_pre_hook(partial(_keep_input, seen, key))

    with torch.no_grad():
        texts = {"text": ours, "dense_text": dense} if dense.can_generate() else {}
        tokens = {key: _generate(model, inputs) for key, model in texts.items()}
        _round_as_split(dense, ours)
        precise, traces, calls = _widened(inputs), [], []
        what, plain = next(iter(dense(**inputs).items()))  # the logits, or without a head the last hidden state
        truth = exact(**precise)[what]
        for call in range(runner.CALLS):
            with runner.explaining(call) as trace:
                calls.append({what: rounding.judge(ours(**inputs)[what], plain, truth)})
            traces.append(trace)
        if tokens:
            noise = (plain - truth).abs().max().item()
            calls.append({"greedy text": _judge_tokens(exact, precise, tokens["text"], tokens["dense_text"], noise)})
    steps, step_traces = zip(*(_judge_step(ours, dense, exact, inputs, call, mesh) for call in range(runner.CALLS)))
    for key, x in list(seen.items())[:1]:
        calls.insert(0, _first_mlp(dense.get_submodule(key), role_of(ours.get_submodule(key), FusedMLP), x, mesh))
    decoded = {key: tokenizer.decode(ids) if tokenizer else str(ids.tolist()) for key, ids in tokens.items()}
    forward, step = traces[0], step_traces[0]
    phases = {"forward": forward.collectives, "training step": step.collectives}
    verdicts = outcome.by_result([*calls, *steps])
    return outcome.gather(mesh, verdicts, ours, dense, forward.gemms + step.gemms, phases) | decoded


def _widened(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: value.double() if value.is_floating_point() else value for key, value in inputs.items()}


def _judge_step(
    ours: Any, dense: Any, exact: Any, inputs: dict[str, Tensor], call: int, mesh: DeviceMesh
) -> tuple[dict[str, rounding.Verdict], Trace]:
    """The loss and every gradient, on a seeded batch of this call's own.

    Our step runs once, since a second try could hide a race. If it fails, only PyTorch's error is looked at closer.
    """
    batch = _training_batch(dense, inputs, call)
    with runner.explaining(call) as trace:
        loss = _step(ours, batch)
    mine, truth = loss | runner.gradients(ours, mesh), _step(exact, _widened(batch)) | runner.gradients(exact)

    def judged(shift: int) -> dict[str, rounding.Verdict]:
        _round_as_split(dense, ours, shift)
        return rounding.judge_all(mine, _step(dense, batch) | runner.gradients(dense), truth, dense.dtype)

    verdicts = judged(0)
    if not all(exchange(mesh.get_group(), all(verdict.passed for verdict in verdicts.values()), "the check")):
        orders = outcome.by_result([verdicts, *map(judged, range(1, _ORDERS))])
        verdicts = {name: rounding.over_orders(each) for name, each in orders.items()}
    return verdicts, trace


def _keep_input(seen: dict[str, Tensor], key: str, _: nn.Module, args: Any) -> None:
    seen[key] = args[0].detach()


def _generate(model: Any, inputs: dict[str, Tensor]) -> Tensor:
    """Greedily. Whisper's own `generate` would leave the decoder's first tokens out of its result."""
    plain = partial(import_transformers().GenerationMixin.generate, model)
    greedy = dict(max_new_tokens=_NEW_TOKENS, do_sample=False, num_beams=1, repetition_penalty=1.0)
    prompt = {key: value for key, value in inputs.items() if key != "decoder_input_ids"}
    # A model whose config asks for a static cache would be compiled on a GPU, into CUDA graphs.
    return (plain if model.config.is_encoder_decoder else model.generate)(**prompt, **greedy, disable_compile=True)[0]


def in_float64(model: Any) -> Any:
    """A copy that stays in float64, though transformers casts to fp32 in its norms, its softmax and its loss.

    With those casts the reference would share PyTorch's rounding errors, and ours would count as the larger.
    """
    exact = copy.deepcopy(model).double()
    if hasattr(exact, "set_experts_implementation"):
        exact.set_experts_implementation("eager")  # PyTorch's grouped GEMM has no float64
    forward = exact.forward

    def widened(*args: Any, **kwargs: Any) -> Any:
        with _Float64ForFloat32():
            return forward(*args, **kwargs)

    exact.forward = widened
    return exact


class _Float64ForFloat32(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        function = Tensor.double if function is Tensor.float else function
        return function(*map(wide, args), **{name: wide(value) for name, value in (kwargs or {}).items()})


def _training_batch(model: Any, inputs: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Like `inputs`, with more rows of text; or for speech, where a row is long, with a longer transcript."""
    config, generator = model.config.get_text_config(decoder=True), torch.Generator().manual_seed(seed)

    def tokens(*shape: int) -> Tensor:
        return torch.randint(config.vocab_size, shape, generator=generator).to(model.device)

    if "input_ids" in inputs:
        lengths = {key: value.shape[1] for key, value in inputs.items() if key.endswith("input_ids")}
        return {key: tokens(_TRAINING_TOKENS // max(lengths.values()), length) for key, length in lengths.items()}
    batch = {key: (torch.rand(x.shape, generator=generator) * 2 - 1).to(x) for key, x in inputs.items()}
    if "decoder_input_ids" in inputs:
        length = min(_TRAINING_TOKENS, getattr(config, "max_target_positions", inputs["decoder_input_ids"].shape[1]))
        batch["decoder_input_ids"] = tokens(1, length)
    return batch


def _step(model: Any, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    """Backward from a language model's loss, which it returns, or from a seeded weighting of another's outputs."""
    config = model.config.get_text_config(decoder=True)
    if "input_ids" in inputs:
        config.pad_token_id = getattr(config, "pad_token_id", None) or 0  # a decoder classifies no batch without one
    if type(model).__name__.endswith(("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")):
        ids = inputs["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"]
        inputs = inputs | {"labels": ids.flip(-1)}

    def backward(outputs: runner.Results) -> runner.Results:
        if "labels" in inputs:
            outputs["output.loss"].backward()
            return {"loss": outputs["output.loss"]}
        generator = torch.Generator().manual_seed(0)
        terms = [(y * torch.randn(y.shape, generator=generator).sign().to(y)).sum() for y in outputs.values()]
        torch.stack(terms).sum().backward()
        return {}

    model.training = True  # for the fused loss. Its modules stay in evaluation mode, so there is no dropout.
    found = runner.step(model, (), inputs, backward)
    model.training = False
    return found


def _inputs(name: str, model: Any) -> tuple[Any, dict[str, Tensor]]:
    """A sentence; or seeded images or speech, or for a folder without a tokenizer, seeded tokens."""
    from transformers.utils import cached_file

    if not (found := inputs_for(model, rows=1)):
        raise ValueError(f"{type(model).__name__} takes neither tokens, images nor speech: check it with tp.verify")
    inputs = next((each for each in reversed(found) if model.main_input_name in each), found[0])
    tokenizer, inputs = None, {key: value for key, value in inputs.items() if key != "attention_mask"}
    if cached_file(name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False):
        tokenizer = import_transformers().AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if tokenizer and "input_ids" in inputs:
        inputs["input_ids"] = tokenizer(_SENTENCE, return_tensors="pt").input_ids
    if "input_ids" in inputs:
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    kinds = {key: model.dtype if value.is_floating_point() else value.dtype for key, value in inputs.items()}
    return tokenizer, {key: value.to(model.device, kinds[key]) for key, value in inputs.items()}


def _as_linear(layer: Any) -> nn.Linear:
    weight = layer.weight.T if is_conv1d(layer) else layer.weight
    linear = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    linear.weight, linear.bias = nn.Parameter(weight.detach()), copy.deepcopy(layer.bias)
    return linear


def _round_as_split(dense: nn.Module, ours: nn.Module, shift: int = 0) -> None:
    """The accuracy rule compares with PyTorch at the same split, where each rank's partial sum is rounded.

    A `shift` rotates each layer's input features, which changes nothing but the order of its sums.
    """

    def forward(theirs: Any, by_rows: bool, ranks: int, x: Tensor) -> Tensor:
        linear: Any = SimpleNamespace(weight=theirs.weight.T if is_conv1d(theirs) else theirs.weight, bias=theirs.bias)
        if shift:
            x, linear.weight = x.roll(shift, -1), linear.weight.roll(shift, 1)
        return reference.by_rows(x, linear, ranks) if by_rows else reference.by_columns(x, [linear], ranks)[0]

    for name, layer in ours.named_modules():
        if isinstance(layer, RowParallelLinear | ColumnParallelLinear):
            theirs = dense.get_submodule(name)
            theirs.forward = partial(forward, theirs, isinstance(layer, RowParallelLinear), layer.ranks)


def _judge_tokens(exact: Any, inputs: dict[str, Tensor], ours: Tensor, dense: Tensor, noise: float) -> rounding.Verdict:
    """Zero for the same text. Where they part, how far ours is below the best float64 logit: a near tie may flip."""
    parted = [place for place, (mine, theirs) in enumerate(zip(ours, dense)) if mine != theirs]
    if not parted:
        return rounding.Verdict(0.0, 0.0, 4 * noise)
    before = ours[None, : parted[0]]
    given = inputs | {"decoder_input_ids": before} if exact.config.is_encoder_decoder else {"input_ids": before}
    logits = exact(**given).logits[0, -1]
    mine, theirs = ((logits.max() - logits[tokens[parted[0]]]).item() for tokens in (ours, dense))
    return rounding.Verdict(mine, theirs, 4 * noise)  # two logits, each within twice PyTorch's largest error


def _first_mlp(owner: nn.Module, fused: Any, x: Tensor, mesh: DeviceMesh) -> dict[str, rounding.Verdict]:
    style, activation = fused.style, fused.activation
    layers = [_as_linear(attrgetter(name)(owner)) for name in (style.first, style.up, style.out) if name]
    with torch.device("meta"):
        plain = reference.MLP(layers[0].in_features, layers[0].out_features, activation, gated=bool(style.up))
    for (name, _), layer in zip(list(plain.named_children()), layers):
        setattr(plain, name, layer)
    kind: Any = tp.ParallelGatedMLP if style.up else tp.ParallelMLP
    ours = kind.from_dense(*layers, mesh, activation=activation, chunks=2)
    dy = torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
    exact = runner.results(copy.deepcopy(plain).double(), x.double(), dy)
    theirs = runner.results(reference.split_over(plain, mesh.size()), x, dy)
    verdicts = rounding.judge_all(runner.results(ours, x, dy, mesh=mesh), theirs, exact)
    return {f"first MLP: {name}": verdict for name, verdict in verdicts.items()}
