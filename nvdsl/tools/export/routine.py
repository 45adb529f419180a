"""The steps of a host function that use the device, as C: memory, tensor maps and launches."""

from __future__ import annotations

from nvdsl.core import dtypes, hopper
from nvdsl.core.dtypes import BY_MLIR
from nvdsl.core.program import Kernel, Parameter
from nvdsl.runtime.cuda import gpu
from nvdsl.runtime.host import planner
from nvdsl.runtime.host.steps import Op
from nvdsl.tools.export import arithmetic, spelling
from nvdsl.tools.export.computation import TOO_WIDE, Computation, new_view
from nvdsl.tools.export.spelling import braces


class Routine(Computation):
    """A whole host function."""

    # Memory

    def gpu_alloc(self, op: Op, operands: list[str]) -> list[str]:
        number = op.results[0]
        kind, made = self._types[number], f"view{number}"
        shape = planner.merged(kind.shape, op.grouped(operands)[1])
        packed = None in kind.strides
        strides = () if packed else kind.strides
        self._names[number] = "scratch memory"
        self._add(f"view {made} = {new_view(0, BY_MLIR[kind.element], shape, strides)};")
        self._add(*[f"take_packed_strides(&{made});"] * packed)
        self._require(
            f"is_within(&{made}, {self._limit})",
            "TOO_LARGE",
            f"scratch memory has a negative extent, or {TOO_WIDE}",
        )
        return [f"allocate(p, {made})"]

    def gpu_memcpy(self, op: Op, operands: list[str]) -> None:
        target, source = operands[-2:]
        same = f"!memcmp({target}.shape, {source}.shape, {target}.rank * sizeof(int64_t))"
        self._require(same, "BAD_ARGUMENT", "a copy's source and target differ in shape")
        self._driver(f"store(p, &{target}, &{source}, 0)", "a copy")

    def memref_copy(self, op: Op, operands: list[str]) -> None:
        self.gpu_memcpy(op, operands[::-1])

    def gpu_memset(self, op: Op, operands: list[str]) -> None:
        (target, bits), dtype = operands[-2:], BY_MLIR[self._types[op.operands[-1]]]
        bits = f"{dtype}_to_bits({bits})" if arithmetic.is_real(dtype) else bits
        self._driver(f"store(p, &{target}, NULL, (uint64_t){bits})", "a fill")

    # Launches

    def _tensor_map(self, op: Op, *im2col: object) -> str:
        box, swizzle, promotion, modes = planner.descriptor(self._types[op.results[0]])
        names = gpu.mode_names(
            self._dtype(op.operands[0]), swizzle, promotion, modes.get("oob") == "nan"
        )
        rest = im2col or (0, *["{0}"] * 3)
        return f"(tensor_map){braces([f'v{op.operands[0]}', *names, braces(box), *rest])}"

    def nvgpu_tma_create_descriptor(self, op: Op, operands: list[str]) -> list[str]:
        return [self._tensor_map(op)]

    def builtin_unrealized_conversion_cast(self, op: Op, operands: list[str]) -> list[str]:
        if "nvdsl.watched" in op.attributes:
            return []  # the launcher tests these first, to choose a routine
        if (message := op.attributes.get("nvdsl.apart")) is not None:
            pair = "&{}, &{}".format(*operands)
            same = f" || coincide({pair})" * ("nvdsl.may_coincide" in op.attributes)
            self._require(f"!may_overlap({pair}){same}", "BAD_ARGUMENT", message)
            return []
        return self._im2col_map(op, operands) if "nvdsl.im2col" in op.attributes else operands

    def _im2col_map(self, op: Op, operands: list[str]) -> list[str]:
        numbers, made = operands[1:], f"map{op.results[0]}"
        axes = len(numbers) // 4
        *geometry, reach = (braces(numbers[i * axes :][:axes]) for i in range(4))
        self._add(f"tensor_map {made} = {self._tensor_map(op, 1, *geometry)};")
        self._require(
            f"im2col_takes(&{made}, ((const int64_t[3]){reach}))",
            "OVER_LIMIT",
            f"im2col over {self._name(op.operands[0])}: the window does not fit in the padded "
            "image, or its stride, padding or dilation is beyond TMA's range",
        )
        return [made]

    def gpu_launch_func(self, op: Op, operands: list[str]) -> None:
        groups = op.grouped(list(op.operands))
        extents = [f"v{number}" for (number,) in groups[1:7]]
        kernel = self._program.kernels[op.attributes["kernel"]]
        self._place = spelling.place(kernel.line or op.line)
        self._check_geometry(kernel, extents[:3], extents[3:])
        self._add(f"if ({' && '.join(extents[:3])}) {{")
        pairs = list(zip(kernel.parameters, groups[planner.KERNEL_OPERANDS], strict=True))
        for parameter, number in pairs:
            self._check_parameter(parameter, number)
        self._add("if (p->queues) {")
        pointers = [each for i, pair in enumerate(pairs) for each in self._pointers(i, *pair)]
        self._add(f"void *parameters[] = {braces(pointers)};")
        self._add(f"int64_t extents[] = {braces(extents)};")
        number = self._number_of(op.attributes["kernel"])
        self._driver(f"start(p, facts, {number}, extents, parameters)", f"launching {kernel.name}")
        self._add("}", "}")

    def _check_geometry(self, kernel: Kernel, grid: list[str], block: list[str]) -> None:
        for axis, v, most, size in zip("xyz", grid, hopper.MAX_GRID, kernel.cluster, strict=True):
            rule = f"the grid's {axis} must be 0 to {most:,}"
            rule += f", and a multiple of the cluster's {size}" * (size > 1)
            self._require(f"0 <= {v} && {v} <= {most} && {v} % {size} == 0", "OVER_LIMIT", rule)
        if kernel.block is None:
            each = [f"1 <= {v} && {v} <= {n}" for v, n in zip(block, (1024, 1024, 64), strict=True)]
            rule = "a block must have 1 to 1024 threads, and at most 64 in z"
            self._require(" && ".join([*each, f"{' * '.join(block)} <= 1024"]), "OVER_LIMIT", rule)

    def _check_parameter(self, parameter: Parameter, number: int) -> None:
        if parameter.kind == "array":
            self._require_aligned(number, max(parameter.alignment, parameter.dtype.itemsize))
        elif parameter.kind == "tensor_map":
            v = f"v{number}.array"
            rules = {
                f"tma_takes_extents(&{v})": "every extent must be 1 to 2^31",
                f"tma_takes_strides(&{v})": "one axis must be contiguous, and the other strides "
                "multiples of 16 bytes, from 0 to below 2^40",
                f"address(&{v}) % 16 == 0": "it must start on a 16-byte boundary",
            }
            if parameter.written:
                row = f"{v}.shape[{v}.rank - 1] * {v}.item_bytes"
                rules[f"{row} % 16 == 0"] = "a store needs rows that are multiples of 16 bytes"
            for holds, rule in rules.items():
                self._require(holds, "OVER_LIMIT", f"TMA over {self._name(number)}: {rule}")
        elif parameter.dtype is dtypes.index and self._narrow:
            self._require(f"fits_32_bits(v{number})", "TOO_LARGE", f"an index {TOO_WIDE}")

    def _pointers(self, position: int, parameter: Parameter, number: int) -> list[str]:
        """Those for one of a kernel's arguments, as `runtime.host.parameters` lays them out."""
        v, index = f"v{number}", dtypes.SIGNED[self._program.index_bits]
        if parameter.kind == "tensor_map":
            self._add(f"CUtensorMap encoded{position};")
            doing = f"encoding the tensor map of {self._name(number)}"
            self._driver(f"encode(p, &{v}, &encoded{position})", doing)
            return [f"&encoded{position}"]
        if parameter.kind == "scalar":
            dtype = index if parameter.dtype is dtypes.index else parameter.dtype
            kind = arithmetic.stored_type(dtype)
            return [f"&({kind}){{({kind}){v}}}"]
        axes, kind = range(parameter.rank), arithmetic.stored_type(index)
        fields = ["offset", *(f"{part}[{axis}]" for part in ("shape", "strides") for axis in axes)]
        return [f"&{v}.base"] * 2 + [f"&({kind}){{({kind}){v}.{field}}}" for field in fields]
