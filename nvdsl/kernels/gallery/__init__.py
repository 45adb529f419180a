"""Kernels in pure tile code, to read and to copy. `nvdsl bench tile` times them and peers."""
