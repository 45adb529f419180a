"""Ready-made kernels, written in the public language."""

from nvdsl.kernels.conv.api import conv2d, conv2d_transpose
from nvdsl.kernels.flash.api import attention
from nvdsl.kernels.fp8.api import grouped_gemm, scaled_gemm
from nvdsl.kernels.matmul.api import gemm
from nvdsl.kernels.rowwise.api import gemm_layernorm, rms_norm, softmax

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
