"""A few layers of a Llama or a mixture of experts, as transformers builds them, and other ways to shard them."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from bench.common.shapes import LORA_RANK, ROPE_THETA, Shape
from tp_triton.comm.groups import locate
from tp_triton.models.compat import import_transformers
from tp_triton.ops import pairs


def dense(shape: Shape, layers: int, vocab: int, device: torch.device | str, dtype: torch.dtype) -> Any:
    """Seeded, so that every rank has the same."""
    transformers = import_transformers()
    family, more = "llama", dict[str, Any]()
    if shape.experts:
        family, more = "mixtral", dict(num_local_experts=shape.experts, num_experts_per_tok=shape.top_k)
    if shape.experts and shape.head_dim:
        family = "qwen3_moe"
        more |= dict(moe_intermediate_size=shape.intermediate, head_dim=shape.head_dim, norm_topk_prob=True)
    config = transformers.AutoConfig.for_model(
        family, **more,
        vocab_size=vocab, hidden_size=shape.hidden, intermediate_size=shape.intermediate, num_hidden_layers=layers,
        num_attention_heads=shape.heads, num_key_value_heads=shape.kv_heads, max_position_embeddings=8192,
        rope_parameters={"rope_type": "default", "rope_theta": ROPE_THETA},
    )  # fmt: skip
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def _with_peft(model: Any, **options: Any) -> Any:
    import peft

    config = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def adapted(model: Any, **options: Any) -> Any:
    """The model itself, frozen, with peft's fp32 LoRA on every linear layer. B is not zero, so A has a gradient."""
    return _with_peft(model, **options).get_base_model()


def by_transformers(model: Any, mesh: DeviceMesh) -> Any:
    """A copy under transformers' own tensor parallelism, which takes all the ranks of the world.

    Adapters are added to that, so peft shards them in its own way.
    """
    import_transformers().logging.disable_progress_bar()
    from transformers.distributed import DistributedConfig

    state = {name.replace(".base_layer", ""): value for name, value in model.state_dict().items()}
    factors = {f"base_model.model.{n.replace('.default', '')}": state.pop(n) for n in list(state) if ".lora_" in n}
    sharded = type(model).from_pretrained(
        None, config=copy.deepcopy(model.config), state_dict=state, dtype=model.dtype,
        distributed_config=DistributedConfig(tp_size=mesh.size()),
    )  # fmt: skip
    if factors:
        import peft

        peft.set_peft_model_state_dict(_with_peft(sharded), factors)
    return sharded


class _Replicated(nn.Linear):
    """The LoRA factor that every rank holds whole, and uses with its own slice of the other."""

    group: str

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, pairs.sum_gradient(self.weight, self.group))


def by_hand(model: Any, mesh: DeviceMesh) -> Any:
    """A copy with this rank's slices in plain PyTorch layers, and blocking collectives on the link of our group.

    It is split as transformers' plan splits it, but has two all-reduces a layer backward, where that has five.
    """
    (group, ranks, rank), model = locate(mesh), copy.deepcopy(model)

    def enter(module: nn.Module, args: Any, kwargs: Any) -> Any:
        if args:
            return (pairs.sum_gradient(args[0], group), *args[1:]), kwargs
        return args, kwargs | {"hidden_states": pairs.sum_gradient(kwargs["hidden_states"], group)}

    def reduce(module: nn.Module, args: Any, partial: Tensor) -> Tensor:
        return pairs.sum_partials(partial, group)

    def gather(module: nn.Module, args: Any, logits: Tensor) -> Tensor:
        return pairs.gather(logits, group, -1, logits.shape[-1] * ranks)

    for name, module in model.named_modules():
        row = "o_proj" in name or "down_proj" in name
        if isinstance(module, nn.Linear) and (".lora_B." if row else ".lora_A.") in name:
            module.__class__ = _Replicated
            vars(module)["group"] = group
        elif isinstance(module, nn.Linear):
            own = module.weight.detach().chunk(ranks, int(row))[rank].clone()
            module.weight = nn.Parameter(own, module.weight.requires_grad)
        elif name.endswith("experts"):
            halves = module.gate_up_proj.detach().unflatten(1, (2, -1)).chunk(ranks, 2)[rank]
            module.gate_up_proj = nn.Parameter(halves.flatten(1, 2).clone())
            module.down_proj = nn.Parameter(module.down_proj.detach().chunk(ranks, 2)[rank].clone())
        if name.endswith(("o_proj", "down_proj", "experts", "lm_head")):
            module.register_forward_hook(gather if name.endswith("lm_head") else reduce)
        if name.endswith(("self_attn", "mlp", "lm_head")):
            module.register_forward_pre_hook(enter, with_kwargs=True)
    return model
