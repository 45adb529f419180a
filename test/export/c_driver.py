"""Builds exported C and calls it, on the real driver or on a mock whose GPU is the simulator."""

import ctypes
import shutil
import subprocess
import traceback
from ctypes import CFUNCTYPE, c_char_p, c_int, c_int64, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nvdsl.compiler import ptxas
from nvdsl.core import dtypes
from nvdsl.core.program import Launch, PixelBox, TensorMap, View
from nvdsl.runtime.host import parameters
from nvdsl.runtime.libraries.adapters import describe
from nvdsl.sim import Simulator

from ..runtime.mock_driver import UNKNOWN, Driver, low, put, words

CODES = "OK BAD_ARGUMENT OVER_LIMIT OUT_OF_BOUNDS TOO_LARGE UNFIT_DEVICE DRIVER_ERROR".split()
# CUtensorMapDataType
ELEMENTS = "u8 u16 u32 i32 u64 i64 f16 f32 f64 bf16".split()
_ARGUMENTS = [f"a{i}" for i in range(16)]
_DECLARED = ", ".join(f"long {name}" for name in _ARGUMENTS)


def compile_c(*arguments, compiler="cc"):
    header = ptxas._find("include/cuda.h")
    if not (shutil.which(compiler) and header):
        pytest.skip(f"needs {compiler} and cuda.h")
    flags = ["-Wall", "-Wextra", "-Werror", "-isystem", Path(header).parent]
    flags += ["-std=c11", "-pedantic"] * (compiler == "cc")
    done = subprocess.run([compiler, *flags, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class SimulatedDriver(Driver):
    """Launches run on the simulator, from the bytes that the launcher passed."""

    def __init__(self, kernels):
        super().__init__()
        self.kernels = kernels  # by cubin
        self.launches, self.tensor_maps, self.live, self.attributes = [], [], {}, {}
        self.modules = []

    def cuModuleLoadData(self, out, image):
        (cubin,) = (c for c in self.kernels if _starts_with(image, c))
        self.modules.append(self.kernels[cubin])
        put(out, len(self.modules))

    def cuModuleGetFunction(self, out, module, name):
        assert ctypes.string_at(name).decode() == self.modules[module - 1].name
        put(out, module)

    def cuModuleUnload(self, module):
        self.modules[module - 1] = None

    def cuFuncSetAttribute(self, function, which, value):
        self.attributes[function, low(which)] = low(value)

    def cuMemAlloc(self, out, size):
        return self.cuMemAllocFromPoolAsync(out, size, 0, 0)

    def cuMemAllocAsync(self, out, size, stream):
        return self.cuMemAlloc(out, size)

    def cuMemFree(self, address):
        del self.live[address]

    cuMemcpyHtoD = cuMemcpyDtoH = Driver.cuMemcpy

    def _encoded(self, out, element, rank, address, shape, strides, box, swizzle, fill, im2col):
        dtype, rank = getattr(dtypes, ELEMENTS[low(element)]), low(rank)
        assert address % 16 == 0 and all(n % 16 == 0 for n in words(strides, rank - 1))
        steps = [1, *(stride // dtype.itemsize for stride in words(strides, rank - 1))]
        view = View("mapped", dtype, address, 0, (*words(shape, rank)[::-1],), (*steps[::-1],))
        swizzle = (0, 32, 64, 128)[low(swizzle)]
        self.tensor_maps.append(TensorMap(view, box, swizzle, 0, bool(low(fill)), im2col))
        assert out % 64 == 0
        put(out, len(self.tensor_maps) - 1)

    def cuTensorMapEncodeTiled(self, out, kind, rank, at, shape, strides, box, a, b, mode, c, fill):
        box = (*words(box, low(rank), c_uint32)[::-1],)
        self._encoded(out, kind, rank, at, shape, strides, box, mode, fill, None)

    def cuTensorMapEncodeIm2col(
        self, out, kind, rank, at, shape, strides, lower, upper, width, n, steps, a, mode, b, fill
    ):  # fmt: skip
        axes = [(*words(each, low(rank) - 2, c_int)[::-1],) for each in (lower, upper, steps + 4)]
        box = low(n), low(width)
        self._encoded(out, kind, rank, at, shape, strides, box, mode, fill, PixelBox(*axes))

    def cuLaunchKernelEx(self, config, function, pointers, extra):
        kernel, (*geometry, shared_bytes) = self.modules[function - 1], words(config, 7, c_uint32)
        assert self.contexts and shared_bytes == kernel.shared_bytes == self.attributes[function, 8]
        assert words(config + 48, 1, c_uint32) == [kernel.early_launch + kernel.cooperative]
        self.launches.append((kernel, geometry, words(config + 32, 1)[0]))
        simulator, sizes = Simulator(), parameters.sizes(kernel)
        copies = {
            start: simulator.allocate(m.size - 256, "memory") for start, m in self.live.items()
        }
        memories = {s: m[s - m.ctypes.data :][: m.size - 256] for s, m in self.live.items()}

        def simulated(view):
            start = max(start for start in copies if start <= view.base)
            return replace(view, base=copies[start] + view.base - start)

        pieces = map(ctypes.string_at, words(pointers, len(sizes)), sizes)
        arguments = [self._argument(each, pieces, simulated) for each in kernel.parameters]
        for start, memory in memories.items():
            simulator.write(copies[start], memory)
        simulator.launch(Launch(kernel, (*geometry[:3],), (*geometry[3:],), (*arguments,)))
        for start, memory in memories.items():
            memory[:] = simulator.read(copies[start], memory.size)

    def _argument(self, parameter, pieces, simulated):
        def number():
            return int.from_bytes(next(pieces), "little", signed=True)

        if parameter.kind == "tensor_map":
            found = self.tensor_maps[int.from_bytes(next(pieces)[:8], "little")]
            return replace(found, view=simulated(found.view))
        if parameter.kind == "scalar":
            dtype = parameter.dtype
            return np.frombuffer(next(pieces), dtype.numpy)[0] if dtype.is_float else number()
        _, base, offset, *rest = (number() for _ in range(3 + 2 * parameter.rank))
        layout = (*rest[: parameter.rank],), (*rest[parameter.rank :],)
        return simulated(View("array", parameter.dtype, base, offset, *layout))


def _starts_with(address, data):
    """Reads no further than the first difference, beyond which the memory may end."""
    return all(
        ctypes.string_at(address + i, len(data[i : i + 8])) == data[i : i + 8]
        for i in range(0, len(data), 8)
    )


def _forwarders():
    """Each entry point calls the pointer of its name, with as many arguments as any takes."""
    return "".join(
        f"int (*{name}_mock)({_DECLARED});\n"
        + "".join(
            f"int {symbol}({_DECLARED}) {{ return {name}_mock({', '.join(_ARGUMENTS)}); }}\n"
            for symbol in (name, f"{name}_v2")
        )
        for name in dir(SimulatedDriver)
        if name.startswith("cu")
    )


class Status(ctypes.Structure):
    _fields_ = [("code", c_int), ("driver", c_int), ("message", c_char_p)]


class Refused(Exception):
    pass


class Library:
    """The C files as a shared library. `mock` is None on the real driver."""

    def __init__(self, folder, sources, mock):
        self.mock, self._callbacks = mock, []
        driver = ["-l:libcuda.so.1"]
        if mock:
            (folder / "mock.c").write_text(_forwarders())
            driver = [folder / "mock.c", "-Wl,-Bsymbolic,-z,defs"]
        target = folder / "library.so"
        compile_c("-shared", "-fPIC", f"-I{folder}", *sources, *driver, "-lm", "-o", target)
        self.c = ctypes.CDLL(str(target))
        for name in dir(mock) if mock else ():
            if name.startswith("cu"):
                self._bind(name, getattr(mock, name))

    def _bind(self, name, method):
        def call(*args):
            try:
                return method(*args) or 0
            except Exception:
                traceback.print_exc()
                return UNKNOWN

        self._callbacks.append(
            CFUNCTYPE(c_int, *[c_uint64] * (method.__code__.co_argcount - 1))(call)
        )
        pointer = ctypes.cast(self._callbacks[-1], c_void_p)
        c_void_p.in_dll(self.c, f"{name}_mock").value = pointer.value

    def driver(self, name, *args):
        result = getattr(self.c, name)(*(c_uint64(x) if isinstance(x, int) else x for x in args))
        assert result == 0, f"{name} gave {result}"

    def checked(self, name, *args):
        function = getattr(self.c, name)
        function.restype = Status
        status = function(*args)
        if status.code:
            raise Refused(f"{CODES[status.code]}: {status.message.decode()}")

    def run(self, name, *args):
        """Call `name_launch`. The whole array beneath each view goes to the device and back."""
        context, module, copies = c_void_p(), c_void_p(), {}
        self.driver("cuInit", 0)
        self.driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        self.driver("cuCtxPushCurrent_v2", context)
        try:
            passed = [self._passed(each, copies) for each in args]
            self.checked(f"{name}_load", ctypes.byref(module))
            self.checked(f"{name}_launch", module, None, *passed)
        finally:
            for (host, size), device in copies.items():
                self.driver("cuMemcpyDtoH_v2", host, device, size)
                self.driver("cuMemFree_v2", device)
            getattr(self.c, f"{name}_unload")(module)
            self.driver("cuCtxPopCurrent_v2", ctypes.byref(context))
            assert not (self.mock and (self.mock.live or any(self.mock.modules))), "a leak"

    def _passed(self, value, copies):
        if not isinstance(value, np.ndarray):
            return ctypes.c_float(value) if isinstance(value, float) else value
        whole, array = value if value.base is None else value.base, describe(value)
        key = whole.ctypes.data, whole.nbytes
        if key not in copies:
            device = c_uint64()
            self.driver("cuMemAlloc_v2", ctypes.byref(device), whole.nbytes or 1)
            self.driver("cuMemcpyHtoD_v2", device, *key)
            copies[key] = device.value
        return array_struct(copies[key] + array.address - key[0], array.shape, array.strides)


def array_struct(data, shape, strides):
    numbers = data, *shape, *strides
    fields = [(f"field{i}", c_int64) for i in range(len(numbers))]
    return type("Array", (ctypes.Structure,), {"_fields_": fields})(*numbers)
