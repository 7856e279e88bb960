"""transformers' `Trainer` and accelerate's `Accelerator` with a sharded model. `model` has what they ask the model.
The object that asks gets a mixin from `trainer` or `accelerator`, and their classes stay as they are. Neither library
is imported until it is in use.
"""
