"""The tile layer: sequential code on whole tiles, for which nvdsl writes the pipeline."""

from nvdsl.tile.algorithms import (
    all_gather,
    arange,
    broadcast_to,
    concatenate,
    reduce,
    scan,
    sort,
    stack,
)
from nvdsl.tile.buffers import SharedTile
from nvdsl.tile.launch import kernel
from nvdsl.tile.operations import copy, fill, fragment, gemm, load, pipelined, shared
from nvdsl.tile.philox import random, random_bits, random_normal
from nvdsl.tile.tensors import Tensor

# fmt: off
__all__ = [
    "all_gather", "arange", "broadcast_to", "concatenate", "copy", "fill", "fragment", "gemm",
    "kernel", "load", "pipelined", "random", "random_bits", "random_normal", "reduce", "scan",
    "shared", "SharedTile", "sort", "stack", "Tensor",
]
# fmt: on
