"""What lets a model that was sharded on the meta device be initialised as the dense model would be."""

from tp_triton.models.surgery import Surgery


def apply(surgery: Surgery) -> None:
    pass
