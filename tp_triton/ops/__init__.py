"""Layers on local tensors, one file each. `library.Op` makes them PyTorch ops with autograd, `tensors` names
their parameters, and `flow` moves a call's tokens through the pipeline.
"""
