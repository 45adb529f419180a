"""Ready-made kernels, written in the public language."""

from nvdsl.kernels.conv.api import conv2d, conv2d_transpose
from nvdsl.kernels.flash.api import attention
from nvdsl.kernels.matmul.api import gemm
from nvdsl.kernels.rows import gemm_layernorm, rms_norm, softmax
from nvdsl.kernels.scaled import grouped_gemm, scaled_gemm

__all__ = [
    "attention",
    "conv2d",
    "conv2d_transpose",
    "gemm",
    "gemm_layernorm",
    "grouped_gemm",
    "rms_norm",
    "scaled_gemm",
    "softmax",
]
