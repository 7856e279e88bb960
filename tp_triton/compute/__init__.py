"""Which implementation runs a kernel (`backend`), under which configuration (`matmul`), and the plain PyTorch
versions of the kernels (`fallback`).
"""
