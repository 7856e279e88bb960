"""Sharding whole models. `parallelize` has three steps: `recognise` describes a model, `proof` keeps the parts with
which a small copy matches the dense one, and `surgery` changes the model.

Each concept has one file, with the way to recognise it, the change that shards it, and the forward that it then runs:
`linear`, `attention`, `multihead`, `mlp`, `experts`, `norms`, `layer`, `loss`, `replicated`, `randomness` and `model`.
A module that stays is given `roles`. `io` loads and saves.
"""
