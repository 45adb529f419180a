"""Ready-made kernels, written in the public language."""

from nvdsl.kernels.conv.api import conv2d, conv2d_transpose
from nvdsl.kernels.flash.api import attention, varlen_attention
from nvdsl.kernels.flash.backward.api import attention_backward, varlen_attention_backward
from nvdsl.kernels.flash.paged import paged_attention
from nvdsl.kernels.fp8.api import grouped_gemm, scaled_gemm
from nvdsl.kernels.fp8.quantise import to_fp8
from nvdsl.kernels.fp8.weight_gradient import grouped_gemm_weight_gradient
from nvdsl.kernels.int4.api import int4_gemm
from nvdsl.kernels.int4.format import PackedInt4
from nvdsl.kernels.int4.packing import pack_int4
from nvdsl.kernels.matmul.api import gemm
from nvdsl.kernels.rowwise.api import gemm_layernorm, rms_norm, softmax
from nvdsl.kernels.rowwise.backward import layer_norm_backward, rms_norm_backward, softmax_backward
from nvdsl.kernels.rowwise.losses import cross_entropy, cross_entropy_backward

__all__ = [
    "PackedInt4",
    "attention",
    "attention_backward",
    "conv2d",
    "conv2d_transpose",
    "cross_entropy",
    "cross_entropy_backward",
    "gemm",
    "gemm_layernorm",
    "grouped_gemm",
    "grouped_gemm_weight_gradient",
    "int4_gemm",
    "layer_norm_backward",
    "pack_int4",
    "paged_attention",
    "rms_norm",
    "rms_norm_backward",
    "scaled_gemm",
    "softmax",
    "softmax_backward",
    "to_fp8",
    "varlen_attention",
    "varlen_attention_backward",
]
