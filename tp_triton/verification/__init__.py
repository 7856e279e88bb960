"""Comparing sharded results with dense ones, for `tp-triton check`, `tp.verify` and a model's small copy.

`runner` takes a step and names its results. `rounding` judges whether they are as accurate as PyTorch's, and `sharding`
whether a shard is misplaced. `reference` has the dense layers, and `ranks` runs what may fail on some ranks only.
"""
