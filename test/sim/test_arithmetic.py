"""Each `arith` and `math` handler, against MLIR's own constant folder."""

import itertools

import numpy as np
import pytest
from mlir import ir

from nvdsl.core import dtypes
from nvdsl.emit.context import fresh_context, nested_ops, run_passes
from nvdsl.sim.machine.decode import decode
from nvdsl.sim.ops.arith import parse_numbers

INTEGERS = {"i8": [-128, -7, -1, 0, 2, 7, 127], "i64": [-(2**63), -7, -1, 0, 3, 2**63 - 1]}
FLOATS = {"f32": ["-2.5", "-0.0", "0.0", "0.3", "3.0e38", "0x7F800000", "0x7FC00000"]}
FLOATS["bf16"] = ["-2.5", "-0.0", "0.0", "0.3", "259.0", "0x7FC0"]
INTEGER_OPS = "addi subi muli andi ori xori shli shrsi shrui maxsi minsi maxui minui".split()
DIVISIONS = "divsi divui remsi remui floordivsi ceildivsi ceildivui".split()
FLOAT_OPS = "addf subf mulf divf remf maximumf minimumf maxnumf minnumf".split()
INTEGER_TESTS = "eq ne slt sle sgt sge ult ule ugt uge".split()
FLOAT_TESTS = "oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno".split()


def simulated_and_folded(cases, result):
    """Each case is an op's text, with `{}` for each operand, the operands, and their type."""
    lines = []
    for number, (text, operands, kind) in enumerate(cases):
        names = [f"%a{number}_{position}" for position in range(len(operands))]
        lines += [
            f"{n} = arith.constant {x} : {kind}" for n, x in zip(names, operands, strict=True)
        ]
        lines += [f"%r{number} = {text.format(*names)}", f'gpu.printf "", %r{number} : {result}']
    source = "gpu.module @m { gpu.func @k() kernel {\n" + "\n".join(lines) + "\ngpu.return } }"
    code = decode(source, 64)
    registers = code.registers.copy()
    with np.errstate(all="ignore"):
        for step in code.steps[:-1:2]:
            step(None, registers)
    simulated = registers[len(cases[0][1]) :: len(cases[0][1]) + 1]
    with fresh_context():
        module = ir.Module.parse(source)
        run_passes(module, "canonicalize")
        for case, value, op in zip(cases, simulated, nested_ops(module, "gpu.printf"), strict=True):
            folded = op.operands[0].owner
            if folded.name == "arith.constant":  # MLIR leaves undefined results unfolded
                text = str(folded.attributes["value"])
                yield case, value, parse_numbers(text, dtypes.BY_MLIR[result].numpy)[0]


def check(cases, result):
    compared = list(simulated_and_folded(cases, result))
    assert len(compared) >= len(cases) / 4
    for case, value, expected in compared:
        assert value.dtype == expected.dtype, case
        assert value.tobytes() == expected.tobytes() or value != value and expected != expected, (
            case
        )


def pairs(names, values, kind):
    return [
        (f"arith.{name} {{}}, {{}} : {kind}", pair, kind)
        for name in names
        for pair in itertools.product(values, repeat=2)
    ]


@pytest.mark.parametrize("kind", INTEGERS)
def test_integers(kind):
    values = INTEGERS[kind]
    check(pairs(INTEGER_OPS, values, kind), kind)
    check(pairs(DIVISIONS, [value for value in values if value], kind), kind)
    check(pairs([f"cmpi {name}," for name in INTEGER_TESTS], values, kind), "i1")
    for name in ("absi", "ctlz", "cttz", "ctpop"):
        check([(f"math.{name} {{}} : {kind}", [value], kind) for value in values], kind)


@pytest.mark.parametrize("kind", FLOATS)
def test_floats(kind):
    check(pairs(FLOAT_OPS, FLOATS[kind], kind), kind)
    check(pairs([f"cmpf {name}," for name in FLOAT_TESTS], FLOATS[kind], kind), "i1")


@pytest.mark.parametrize(
    ("name", "source", "target", "values"),
    [
        ("extsi", "i8", "i32", INTEGERS["i8"]),
        ("extui", "i8", "i32", INTEGERS["i8"]),
        ("extsi", "i1", "i32", [0, 1]),
        ("trunci", "i64", "i8", INTEGERS["i64"]),
        ("trunci", "i8", "i1", INTEGERS["i8"]),
        ("sitofp", "i64", "f32", INTEGERS["i64"]),
        ("uitofp", "i64", "f32", INTEGERS["i64"]),
        ("fptosi", "f32", "i8", ["-2.5", "0.9", "127.0"]),
        ("fptoui", "f32", "i8", ["2.5", "200.0"]),
        ("extf", "bf16", "f32", FLOATS["bf16"]),
        ("truncf", "f32", "f8E4M3FN", ["-2.5", "448.0", "0.015625"]),
        ("bitcast", "f32", "i32", FLOATS["f32"]),
    ],
)
def test_casts(name, source, target, values):
    check([(f"arith.{name} {{}} : {source} to {target}", [x], source) for x in values], target)
