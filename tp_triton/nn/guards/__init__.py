"""Guards on DTensor itself, so that a dense script's reads, writes, draws and files are right or raise.

Parameters are plain DTensors, since a subclass would not survive `torch.compile`, `to()` or `state_dict()`. So the
guards are on PyTorch's class, and each passes over a tensor on a mesh where we have sharded nothing (`meshes`).
"""
