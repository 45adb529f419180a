# RUN: env MLIR_NVDSL_PRINT_IR=1 %PYTHON %s | filecheck %s --check-prefix=IR
# RUN: %PYTHON %s | filecheck %s
"""Chapter 1: threads that print.

`nv.jit` makes a host function. Python runs it once, to record what it does, and the record is
compiled. Inside it, `nv.kernel` marks the part that every thread of a grid runs.

Run it with MLIR_NVDSL_PRINT_IR=1 to see the record instead.
"""

import os

import numpy as np

import nvdsl as nv


@nv.jit
def count_from(first, seen):
    @nv.kernel(grid=1, block=4)
    def greet():
        thread = nv.thread_id.x
        # `first` is known only at run time, so this addition and this print happen on the device.
        print(f"thread {thread} has {first + thread}")
        seen[thread] = first + thread

    greet()


seen = np.zeros(4, np.int32)
count_from(100, seen)

if os.getenv("MLIR_NVDSL_PRINT_IR") not in ("1", "tree"):
    np.testing.assert_array_equal(seen, np.arange(100, 104))
    print("PASS")

# CHECK-DAG: thread 0 has 100
# CHECK-DAG: thread 3 has 103
# CHECK-DAG: PASS

# IR: func.func @count_from(%[[FIRST:.*]]: i32, %[[SEEN:.*]]: memref<4xi32>)
# IR: gpu.launch
# IR: gpu.thread_id x
# IR: arith.addi %[[FIRST]]
# IR: gpu.printf "thread %lld has %lld\0A"
# IR: memref.store {{.*}}, %[[SEEN]]
