"""What `parallelize` adds to a model as a whole, and to the Hugging Face and peft models inside it."""

from tp_triton.models import adapters, families
from tp_triton.models.runtime import pretrained
from tp_triton.models.surgery import Surgery
from tp_triton.nn.peft_guard import from_peft


def apply(surgery: Surgery) -> None:
    for name, module in surgery.model.named_modules():
        if from_peft(module) and hasattr(type(module), "update_layer"):
            surgery.mix_in(name, adapters.ShardedLora)
        elif families.is_pretrained(module) or adapters.unwrapped(module) is not module:
            mixin = pretrained.ShardedPretrained if families.is_pretrained(module) else pretrained.SavedTogether
            surgery.mixins.append(
                (name, mixin, dict(tp_group=surgery.group, tp_parameters=len([*module.parameters()])))
            )
