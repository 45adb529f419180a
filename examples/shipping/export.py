"""Export the library's GEMM as a linear layer for C, which main.c then runs:

python examples/shipping/export.py build
cc -Ibuild -I$CUDA_HOME/include examples/shipping/main.c build/linear.c -lcuda -lm -o build/main
build/main 4096 4096 4096
"""

import argparse

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl import kernels

parser = argparse.ArgumentParser()
parser.add_argument("folder")
parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 4096])
parser.add_argument("--columns", type=int, default=4096)
parser.add_argument("--depth", type=int, default=4096)
options = parser.parse_args()

# Only the layouts matter, so the arrays can stay uninitialised.
x = np.empty((max(options.rows), options.depth), bfloat16)
weights = np.empty((options.columns, options.depth), bfloat16)
out = np.empty((max(options.rows), options.columns), bfloat16)

examples = [(x[:rows], weights.T, out[:rows]) for rows in options.rows]
for file in nv.export(f"{options.folder}/linear", kernels.gemm, *examples):
    print(file)
