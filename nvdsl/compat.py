"""The names of LLVM's `tools/nvdsl.py`, for scripts that used its star import."""

import ctypes
import functools
import os
import sys

import numpy as np
from mlir import ir
from mlir.dialects import arith, func, gpu, memref, nvgpu, nvvm, scf
from mlir.extras import types as T

from nvdsl import (
    NVDSL,
    TMA,
    WARP_GROUP_SIZE,
    Mbarriers,
    Warpgroup,
    WGMMAMatrix,
    WGMMAType,
    const,
    get_dynamic_shared_memory,
    get_type_size,
)
