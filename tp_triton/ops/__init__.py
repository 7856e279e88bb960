"""Layers on local tensors, one file each. `library` makes them `torch.library` ops with autograd, `tensors` names
their parameters, and `flow` moves a call's tokens through the pipeline.
"""
