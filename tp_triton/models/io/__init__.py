"""Hugging Face checkpoints into a sharded model, and out of it.

In: `dense` has transformers and peft load the dense model, with weights that stay in their files (`deferred`, `files`),
and `fill` reads this rank's slices of them. `load` does that for a model that is already sharded. Out: `save`, `shards`
and `commit`.
"""
