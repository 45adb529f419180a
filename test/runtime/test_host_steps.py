"""The lowering and the executor, on host functions that launch nothing or are only planned."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from nvdsl.core import dtypes
from nvdsl.core.errors import ArgumentError, LimitError, MemoryAccessError, TraceError
from nvdsl.core.program import Parameter
from nvdsl.runtime.host import scalars
from nvdsl.runtime.host.statements import NeedsWideIndex

from .programs import kernel_of, launch, launches_of, plan_of, run


def scalar_result(body, result_type, parameters="", *values):
    """The value of `%r`, as a kernel would be given it."""
    kernel = kernel_of(Parameter("scalar", dtypes.BY_MLIR[result_type]))
    plan = plan_of(parameters, f"{body}\n{launch(f'%r : {result_type}')}", *values, kernel=kernel)
    return launches_of(plan)[0].arguments[0]


@pytest.mark.parametrize(
    ("op", "a", "b", "expected"),
    [
        ("divsi", -7, 2, -3),
        ("remsi", -7, 2, -1),
        ("floordivsi", -7, 2, -4),
        ("ceildivsi", 7, 2, 4),
        ("ceildivsi", -7, 2, -3),
        ("divui", -2, 2, 127),
        ("remui", -1, 10, 5),
        ("addi", 127, 1, -128),
        ("muli", 16, 17, 16),
        ("shrsi", -8, 1, -4),
        ("shrui", -8, 1, 124),
        ("shli", 3, 7, -128),
        ("minui", -1, 1, 1),
        ("minsi", -1, 1, -1),
    ],
)
def test_integer_ops(op, a, b, expected):
    body = f"%r = arith.{op} %a, %b : i8"
    assert scalar_result(body, "i8", "%a: i8, %b: i8", np.int8(a), np.int8(b)) == expected


@pytest.mark.parametrize(
    ("comparison", "a", "b", "expected"),
    [
        ("cmpi slt", np.int32(-1), np.int32(0), 1),
        ("cmpi ult", np.int32(-1), np.int32(0), 0),
        ("cmpi uge", np.int32(-1), np.int32(0), 1),
        ("cmpf olt", 1.0, 2.0, 1),
        ("cmpf oge", 1.0, 2.0, 0),
        ("cmpf ule", 2.0, 2.0, 1),
        ("cmpf une", 2.0, 2.0, 0),
        ("cmpf une", np.nan, np.nan, 1),
        ("cmpf oeq", np.nan, np.nan, 0),
    ],
)
def test_comparisons(comparison, a, b, expected):
    kind = "f32" if isinstance(a, float) else "i32"
    body = f"%r = arith.{comparison}, %a, %b : {kind}"
    assert scalar_result(body, "i1", f"%a: {kind}, %b: {kind}", a, b) == expected


INTEGER_OPS = [
    *"addi subi muli andi xori divsi remsi divui remui minsi maxsi minui shli shrsi shrui".split(),
    *(f"cmpi {predicate}," for predicate in "eq ne slt sle sgt sge ult uge".split()),
]


@pytest.mark.parametrize("dtype", [dtypes.i8, dtypes.i64], ids=str)
@pytest.mark.parametrize("op", INTEGER_OPS)
def test_what_ranges_simplify_equals_the_plain_op(op, dtype):
    """Each operand is an argument, one known not to be negative, or a constant."""
    limits, name = np.iinfo(dtype.numpy), op.split()[0]
    numbers = [limits.min, limits.min + 1, -7, -1, 0, 1, 3, 4, 7, limits.max]
    target = dtypes.bool_ if name == "cmpi" else dtype
    predicates = "eq ne slt sle sgt sge ult ule ugt uge".split()
    predicate = predicates.index(op[5:-1]) if name == "cmpi" else None
    operation = scalars.Operation(f"arith.{name}", dtype, target, predicate, None)
    forms = {
        "%x": lambda n: n,
        "%natural_x": lambda n: max(n, 0),
        "%k_x": lambda n: 3,
        "%m_x": lambda n: -1,
    }
    setup = f"%zero = arith.constant 0 : {dtype}\n" + "".join(
        f"%natural_{x} = arith.maxsi %{x}, %zero : {dtype}\n"
        f"%k_{x} = arith.constant 3 : {dtype}\n%m_{x} = arith.constant -1 : {dtype}\n"
        for x in "ab"
    )
    kernel = kernel_of(Parameter("scalar", target))
    for first, second in itertools.product(forms, repeat=2):
        operands = f"{first.replace('x', 'a')}, {second.replace('x', 'b')}"
        body = f"{setup}%r = arith.{op} {operands} {{nvdsl.wraps}} : {dtype}\n"
        example = dtype.numpy.type(limits.max)
        body += launch(f"%r : {target.mlir}")
        routine = plan_of(
            f"%a: {dtype}, %b: {dtype}", body, example, example, kernel=kernel
        ).build.routine
        for a, b in itertools.product(numbers, repeat=2):
            values = forms[first](a), forms[second](b)
            if values[1] or name not in scalars.DIVISIONS:
                ((_, (_, passed)),), _ = routine.evaluate(None, [None], a, b)
                assert passed == [scalars.held(scalars.evaluate(operation, values), target)], body


def test_a_loop_may_swap_views_and_writes_only_those_that_it_reaches():
    kind = "memref<?xi32>"
    body = f"""
    %one = arith.constant 1 : i32
    %x, %y = scf.for %i = %c0 to %n step %c1 iter_args(%p = %a, %q = %b) -> ({kind}, {kind}) {{
      gpu.memset %q, %one : {kind}, i32
      scf.yield %q, %p : {kind}, {kind}
    }}"""
    for n, expected in enumerate([[0, 0], [0, 3], [2, 3]]):
        a, b = np.zeros(2, "i4"), np.zeros(3, "i4")
        a.flags.writeable = n == 2
        run(f"%a: {kind}, %b: {kind}, %n: index", body, a, b, n)
        assert [a.sum(), b.sum()] == expected


def test_floats_round_at_each_step():
    body = "%s = arith.addf %a, %b : f32\n%r = arith.subf %s, %a : f32"
    assert scalar_result(body, "f32", "%a: f32, %b: f32", 2.0**24, 1.0) == 0
    assert scalar_result("%r = math.rsqrt %a : f32", "f32", "%a: f32", 4.0) == 0.5


def test_bools_extend_by_sign_or_zero():
    assert scalar_result("%r = arith.extsi %a : i1 to i32", "i32", "%a: i1", True) == -1
    assert scalar_result("%r = arith.extui %a : i1 to i32", "i32", "%a: i1", True) == 1


def test_loops_and_branches():
    body = """
    %sum = scf.for %i = %c0 to %n step %c1 iter_args(%s = %c0) -> index {
      %next = arith.addi %s, %i : index
      scf.yield %next : index
    }
    %r = scf.while (%x = %c1) : (index) -> index {
      %small = arith.cmpi slt, %x, %sum : index
      scf.condition(%small) %x : index
    } do {
    ^body(%x: index):
      %twice = arith.addi %x, %x : index
      scf.yield %twice : index
    }"""
    assert scalar_result(body, "index", "%n: index", 10) == 64


def test_a_zero_divisor_is_refused():
    with pytest.raises(ArgumentError, match="divisor zero"):
        scalar_result("%r = arith.divsi %c1, %n : index", "index", "%n: index", 0)


def test_copies_follow_strides_and_write_only_the_view(device):
    a = np.arange(12, dtype=np.float32).reshape(3, 4)
    whole = np.full((6, 8), -1, np.float32)
    view, transposed = "memref<4x3xf32, strided<[-8, 2]>>", "memref<4x3xf32, strided<[1, 4]>>"
    body = f"""
    %t = memref.transpose %a (i, j) -> (j, i) : memref<3x4xf32> to {transposed}
    gpu.memcpy %b, %t : {view}, {transposed}"""
    run(f"%a: memref<3x4xf32>, %b: {view}", body, a, whole[4:0:-1, 1:7:2])
    expected = np.full((6, 8), -1, np.float32)
    expected[4:0:-1, 1:7:2] = a.T
    np.testing.assert_array_equal(whole, expected)


@pytest.mark.parametrize(
    "value",
    [np.int8(-3), ml_dtypes.bfloat16(1.5), np.float32(2.5), np.int64(2**40 + 7), np.float64(0)],
    ids=lambda value: value.dtype.name,
)
def test_memset_of_a_row(device, value):
    a, kind = np.ones((3, 4), value.dtype), dtypes.BY_NUMPY[value.dtype].mlir
    row = f"memref<3x{kind}, strided<[1], offset: 5>>"
    body = f"""
    %row = memref.subview %a[1, 1] [1, 3] [1, 1] : memref<3x4x{kind}> to {row}
    gpu.memset %row, %v : {row}, {kind}"""
    run(f"%a: memref<3x4x{kind}>, %v: {kind}", body, a, value)
    expected = np.ones((3, 4), value.dtype)
    expected[1, 1:] = value
    np.testing.assert_array_equal(a, expected)


def test_aliased_arguments_stay_aliased(device):
    memory, seen = np.zeros(6, np.int32), np.zeros(4, np.int32)
    body = """
    %seven = arith.constant 7 : i32
    %scratch = gpu.alloc () : memref<4xi32>
    gpu.memset %a, %seven : memref<4xi32>, i32
    gpu.memcpy %scratch, %b : memref<4xi32>, memref<4xi32>
    gpu.memcpy %seen, %scratch : memref<4xi32>, memref<4xi32>"""
    parameters = "%a: memref<4xi32>, %b: memref<4xi32>, %seen: memref<4xi32>"
    run(parameters, body, memory[:4], memory[2:], seen)
    assert seen.tolist() == [7, 7, 0, 0]
    assert memory.tolist() == [7, 7, 7, 7, 0, 0]


FILL = "%one = arith.constant 1 : i32\ngpu.memset %a, %one : memref<4xi32>, i32\n"


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        ('%no = arith.constant false\ncf.assert %no, "too odd"', ArgumentError, "too odd"),
        ("%x = memref.load %a[%c0] : memref<4xi32>", TraceError, "only a kernel"),
        ("%x = memref.alloc() : memref<4xi32>", TraceError, "cannot run on the host"),
        ("gpu.dealloc %a : memref<4xi32>", MemoryAccessError, "the caller's"),
        (
            "%x = memref.subview %a[%c1] [4] [1] : memref<4xi32> to "
            "memref<4xi32, strided<[1], offset: ?>>",
            MemoryAccessError,
            "4 elements from 1",
        ),
        (
            "%x = memref.reinterpret_cast %a to offset: [0], sizes: [5], strides: [1] : "
            "memref<4xi32> to memref<5xi32>",
            MemoryAccessError,
            "leaves args.0.",
        ),
        (
            "%x = gpu.alloc () : memref<4xi32>\ngpu.dealloc %x : memref<4xi32>\n"
            "gpu.memcpy %a, %x : memref<4xi32>, memref<4xi32>",
            MemoryAccessError,
            "after gpu.dealloc",
        ),
        (
            "%x = gpu.alloc (%c1) : memref<?xi32>\n"
            "gpu.memcpy %a, %x : memref<4xi32>, memref<?xi32>",
            ArgumentError,
            "shapes must be equal",
        ),
        (
            "%n = arith.constant 1025 : index\n" + launch("%a : memref<4xi32>", block="%n"),
            LimitError,
            "1025 threads",
        ),
        (
            "%n = arith.constant -1 : index\n" + launch("%a : memref<4xi32>", grid="%n"),
            LimitError,
            "grid",
        ),
    ],
)
def test_a_late_mistake_is_refused_before_anything_is_written(mistake, error, message):
    a = np.zeros(4, np.int32)
    kernel = kernel_of(Parameter("array", dtypes.i32, 1))
    with pytest.raises(error, match=message):
        run("%a: memref<4xi32>", FILL + mistake, a, kernel=kernel)
    assert not a.any()


def test_a_read_only_output_is_refused():
    a = np.zeros(4, np.int32)
    a.flags.writeable = False
    with pytest.raises(ArgumentError, match="read-only"):
        run("%a: memref<4xi32>", FILL, a)


def test_a_parameters_alignment_is_checked():
    kernel = kernel_of(Parameter("array", dtypes.i32, 1, alignment=16))
    with pytest.raises(ArgumentError, match="4 bytes past a 16-byte boundary"):
        run(
            "%a: memref<4xi32>", launch("%a : memref<4xi32>"), np.zeros(8, "i4")[1:5], kernel=kernel
        )


def test_too_many_parameter_bytes_are_refused():
    kernel = kernel_of(*[Parameter("scalar", dtypes.f64)] * 4096)
    with pytest.raises(LimitError, match="32,768 bytes"):
        plan_of("%x: f64", launch(", ".join(["%x : f64"] * 4096)), np.float64(1), kernel=kernel)


def test_large_scratch_asks_for_wide_indices():
    with pytest.raises(NeedsWideIndex):
        plan_of("%n: index", "%x = gpu.alloc (%n, %n) : memref<?x?xi8>", 1 << 16)


MATRIX = "memref<?x?xf16, strided<[?, 1]>>"
DESCRIPTOR = (
    "!nvgpu.tensormap.descriptor<tensor = memref<8x64xf16, 3>, swizzle = swizzle_128b, "
    "l2promo = l2promo_128b, oob = zero, interleave = none>"
)
TMA_LAUNCH = f"""
%rows = arith.constant 8 : index
%columns = arith.constant 64 : index
%any = memref.cast %a : {MATRIX} to memref<*xf16>
%map = nvgpu.tma.create.descriptor %any box[%rows, %columns] : memref<*xf16> -> {DESCRIPTOR}
%pointer = builtin.unrealized_conversion_cast %map : {DESCRIPTOR} to !llvm.ptr
{launch("%pointer : !llvm.ptr", grid="%blocks")}"""


def run_tma(a, blocks=1, written=False, **fields):
    kernel = kernel_of(Parameter("tensor_map", dtypes.f16, 2, written=written), **fields)
    return run(f"%a: {MATRIX}, %blocks: index", TMA_LAUNCH, a, blocks, kernel=kernel)


@pytest.mark.parametrize(
    ("array", "written", "message"),
    [
        (np.zeros((128, 100), "f2"), False, "200-byte stride"),
        (np.zeros((128, 104), "f2")[:, 1:], False, "2 bytes past"),
        (np.zeros((128, 104), "f2")[:, :100], True, "rows have 200 bytes"),
    ],
)
def test_tensor_map_limits(array, written, message):
    with pytest.raises(LimitError, match=message):
        run_tma(array, written=written)


def test_an_empty_grid_runs_nothing_and_needs_no_tensor_map():
    kernel = kernel_of(Parameter("tensor_map", dtypes.f16, 2))
    empty = np.zeros((0, 64), "f2")
    call = plan_of(f"%a: {MATRIX}, %blocks: index", TMA_LAUNCH, empty, 0, kernel=kernel)
    assert not launches_of(call) and not call.used_buffers
