"""Seeded inputs for a Hugging Face model of text, images or speech."""

from typing import Any

import torch
from torch import Tensor

from tp_triton.models.tracing import arguments_of

ROWS, LENGTH = 2, 7


def candidates(model: Any, rows: int = ROWS) -> list[dict[str, Tensor]]:
    """On the CPU. The first runs the most of the model, and later ones leave out what it may not take together."""
    config, takes, generator = model.config, arguments_of(model), torch.Generator().manual_seed(0)
    text, vision = config.get_text_config(decoder=True), getattr(config, "vision_config", config)

    def numbers(*shape: int) -> Tensor:
        return torch.rand(rows, *shape, generator=generator) * 2 - 1

    def tokens(length: int) -> Tensor:
        special = [value for key, value in (vars(config) | vars(text)).items() if "token_i" in key]
        plain = torch.tensor([token for token in range(3, min(text.vocab_size, 100)) if token not in special])
        return plain[torch.randint(len(plain), (rows, length), generator=generator)]

    found: dict[str, Tensor] = {}
    if "input_ids" in takes and getattr(text, "vocab_size", None):
        found["input_ids"] = tokens(LENGTH)
        if "attention_mask" in takes:
            found["attention_mask"] = (torch.arange(rows * LENGTH) > 0).long().view(rows, LENGTH).flip(0, 1)
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        found["decoder_input_ids"] = tokens(LENGTH - 2)
    if model.main_input_name == "input_features" and hasattr(config, "max_source_positions"):
        found["input_features"] = numbers(config.num_mel_bins, 2 * config.max_source_positions)
    if model.main_input_name == "input_values":
        found["input_values"] = numbers(4000)
    optional = {}
    if "pixel_values" in takes and (size := getattr(vision, "image_size", None)):
        sides = (size, size) if isinstance(size, int) else size
        optional["pixel_values"] = numbers(getattr(vision, "num_channels", 3), *sides)
    if "encoder_hidden_states" in takes and isinstance(width := getattr(text, "hidden_size", None), int):
        optional["encoder_hidden_states"] = numbers(3, width)
    return [each for each in ([found | optional] if optional else []) + [found] if each]
