"""How many rows GRPO and RLOO generate at a time.

Their configs take `generation_batch_size` or `steps_per_generation`, and derive the other as if each rank had a batch.
Afterwards nothing tells which was given. A config is often made before any model, so this is noted from our import on.
"""

from typing import Any

import torch.distributed as dist

from tp_triton.integrations.patches import wrap


def watch(library: Any) -> None:
    def post_init(original: Any, args: Any) -> None:
        """TRL's configs call this before they derive anything."""
        if hasattr(args, "steps_per_generation"):
            args.tp_steps_were_derived = getattr(args, "generation_batch_size", None) is not None
        original(args)

    wrap(library.TrainingArguments, "__post_init__", post_init)


def count_groups(args: Any, ranks: int) -> None:
    """Derives the size again, with one batch for each group of that many ranks."""
    groups = dist.get_world_size() // ranks
    batch, steps = args.per_device_train_batch_size * groups, args.steps_per_generation
    if args.generation_batch_size != batch * steps:
        if not hasattr(args, "tp_steps_were_derived"):
            raise ValueError(
                f"the {type(args).__name__} counted each of a group's {ranks} ranks as a batch, and no longer tells "
                "whether it was given generation_batch_size or steps_per_generation: import tp_triton before making it"
            )
        steps = args.generation_batch_size // batch if args.tp_steps_were_derived else steps
    sizes = [("generation", batch * steps, args.num_generations)]
    if args.eval_strategy != "no":
        completions = getattr(args, "num_generations_eval", None) or args.num_generations
        sizes.append(("evaluation", args.per_device_eval_batch_size * groups, completions))
    for what, rows, completions in sizes:
        if rows % completions:
            raise ValueError(
                f"the {what} batch of {rows} must be divisible by a prompt's {completions} completions. A group's "
                f"{ranks} ranks share one batch, so raise the batch size for each device, or lower num_generations."
            )
    args.generation_batch_size, args.steps_per_generation = batch * steps, steps
