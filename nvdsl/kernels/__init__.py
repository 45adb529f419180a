"""Ready-made kernels, written in the public language."""

from nvdsl.kernels.matmul.api import gemm
from nvdsl.kernels.scaled import grouped_gemm, scaled_gemm

__all__ = ["gemm", "grouped_gemm", "scaled_gemm"]
