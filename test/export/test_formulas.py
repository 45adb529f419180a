"""Each formula of a scalar op means in C what it means in Python."""

import ctypes
import itertools
import math

import numpy as np
import pytest

from nvdsl.core import dtypes
from nvdsl.runtime.host import scalars
from nvdsl.tools.export import arithmetic, files

from .c_driver import compile_c

REALS = [-math.inf, -1e30, -2.5, -0.0, 0.0, 0.5, 1.0, 3.0, 1e30, math.inf, math.nan]
REALS += [0.1, 2**-30 - 1, math.nextafter(0.5, 0)]  # for which rounding twice would show


def operations(dtype):
    table, comparison, count = (
        (scalars._FLOAT, "cmpf", 16) if dtype.is_float else (scalars._INTEGER, "cmpi", 10)
    )
    for name in table:
        target = dtype
        if name.endswith("tofp"):
            target = dtypes.f64
        elif name.startswith(("fpto", "is")):
            target = dtypes.bool_ if name in scalars._TESTS else dtypes.i32
        arity = 3 if name == "fma" else 2
        if name in scalars._LIBM and name not in ("fma", "copysign", "atan2"):
            arity = 1
        yield scalars.Operation(f"op.{name}", dtype, target, None, None), arity
    for predicate in range(count):
        yield scalars.Operation(f"op.{comparison}", dtype, dtypes.bool_, predicate, None), 2


@pytest.mark.parametrize("dtype", [dtypes.i8, dtypes.i64, dtypes.f64], ids=str)
def test_c_and_python_agree(tmp_path, dtype):
    cases, support = [*operations(dtype)], files._text("support.c")
    source = "#include <math.h>\n#include <stdint.h>\n"
    source += support[support.index("/* Scalars */") : support.index("/* Views */")]
    held = arithmetic.held_type
    for number, (op, arity) in enumerate(cases):
        result = arithmetic.evaluate(op, *"aba"[:arity])
        source += f"{held(op.target)} f{number}({held(dtype)} a, {held(dtype)} b) "
        source += f"{{ (void)a, (void)b; return {result}; }}\n"
    (tmp_path / "f.c").write_text(source)
    compile_c("-shared", "-fPIC", tmp_path / "f.c", "-lm", "-o", tmp_path / "f.so")
    library, in_c = ctypes.CDLL(tmp_path / "f.so"), {True: ctypes.c_double, False: ctypes.c_int64}
    high = 2 ** (dtype.bits - 1) - 1
    numbers = REALS if dtype.is_float else [-high - 1, -7, -1, 0, 1, 2, 7, 63, 64, high]
    for number, (op, arity) in enumerate(cases):
        function = library[f"f{number}"]
        function.argtypes, function.restype = [in_c[dtype.is_float]] * 2, in_c[op.target.is_float]
        formula = scalars.formula(op, "aba"[:arity])
        in_python = eval(f"lambda a, b: {formula}", {**scalars.FUNCTIONS})
        for a, b in itertools.product(numbers, repeat=2):
            if b or op.name not in scalars.DIVISIONS:
                found, expected = function(a, b), scalars.held(in_python(a, b), op.target)
                is_close = dtype.is_float and np.isclose(found, expected, 1e-14, 0, equal_nan=True)
                assert found == expected or is_close, (op, a, b)
