"""The tile layer: sequential code on whole tiles, for which nvdsl writes the pipeline."""

from nvdsl.tile.launch import kernel
from nvdsl.tile.operations import copy, fill, fragment, gemm, load, pipelined, reduce, shared

__all__ = ["copy", "fill", "fragment", "gemm", "kernel", "load", "pipelined", "reduce", "shared"]
