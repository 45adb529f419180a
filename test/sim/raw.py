"""Runs hand-written IR, in which `%c0`-`%c64` are indices and `%i0`-`%i64` are i32."""

import numpy as np

from nvdsl.core import dtypes
from nvdsl.core.program import Kernel, Launch, Parameter, TensorMap, View
from nvdsl.sim import Simulator


def launch(body, *, block, grid=1, cluster=1, shared=(), boxes=None, **arrays):
    """Run `body` on `arrays`, which it knows by their names, and return them as it leaves them."""
    sim, views, arguments, declared = Simulator(), {}, [], []
    for name, array in arrays.items():
        dtype, address = dtypes.as_dtype(array.dtype), sim.allocate(array.nbytes, name)
        sim.write(address, array.view(np.uint8))
        strides = tuple(stride // array.itemsize for stride in array.strides)
        views[name] = view = View(name, dtype, address, 0, array.shape, strides)
        memref = f"memref<{'x'.join(map(str, array.shape))}x{dtype.mlir}>"
        arguments.append(TensorMap(view, *boxes[name]) if name in (boxes or {}) else view)
        declared.append(f"%{name}: {'!llvm.ptr' if name in (boxes or {}) else memref}")
    constants = "".join(
        f"%c{n} = arith.constant {n} : index\n%i{n} = arith.constant {n} : i32\n" for n in range(65)
    )
    source = f"""gpu.module @m {{ gpu.func @k({", ".join(declared)}) kernel {{
        {constants} %tid = gpu.thread_id x
        %t = arith.index_cast %tid : index to i32
        %first = arith.cmpi eq, %tid, %c0 : index
        {body}
        gpu.return }} }}"""
    parameters = tuple(Parameter("array", view.dtype, written=True) for view in views.values())
    size = sum(buffer.size for buffer in shared)
    kernel = Kernel("k", source, parameters, 64, (block, 1, 1), (cluster, 1, 1), size, shared)
    sim.launch(Launch(kernel, (grid, 1, 1), (block, 1, 1), tuple(arguments)))
    return {
        name: sim.read(views[name].base, array.nbytes).view(array.dtype).reshape(array.shape)
        for name, array in arrays.items()
    }
