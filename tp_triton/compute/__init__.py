"""Which implementation runs a kernel (`backend`), and which runs a GEMM (`matmul`): ours or `cublas`.

At its `first_use`, a kernel is compared with its plain PyTorch version (`fallback`): a GEMM in `race`, and the others
in `checked`.
"""
