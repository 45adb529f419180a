"""Ready-made kernels, written in the public language."""

from nvdsl.kernels.matmul.api import gemm

__all__ = ["gemm"]
