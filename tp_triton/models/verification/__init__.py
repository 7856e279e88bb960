"""Holding a sharded copy of a model to the dense one: `verify`, and what it shares with `recognition`'s trial."""
