"""What sharding has made of each model so far, kept in `tests/pinned`. `pytest --write-docs` renews those files."""

import json
import re
import zlib
from collections import Counter
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "pinned"


def layout(model):
    """Each parameter's global shape and placement, once for all the layers."""
    named = model.named_parameters()
    return {re.sub(r"\.\d+\.", ".*.", name): f"{list(p.shape)} {p.placements[0]}" for name, p in named}


def work(trace):
    """The ops of a traced step, and what they sent."""
    sent = Counter(f"{event.kind} {event.nbytes}" for event in trace.collectives)
    return dict(ops=Counter(choice.layer for choice in trace.schedules), collectives=sent)


def digest(value):
    return zlib.crc32(json.dumps(value, sort_keys=True).encode())


def read(name):
    return json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))


def write(name, entries):
    """One line for each entry, so that a change shows as that line."""
    lines = [f"{json.dumps(key)}: {json.dumps(value, sort_keys=True)}" for key, value in entries.items()]
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
