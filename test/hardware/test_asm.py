"""Users' inline PTX."""

import subprocess
import sys

import numpy as np
import pytest

import nvdsl as nv

BITS = np.random.default_rng(0).integers(0, 2**32, 64, np.uint32)


def each_element(function, x, dtype=None, *, compile_only=False):
    @nv.jit
    def apply(x, out):
        @nv.kernel(grid=1, block=len(x))
        def kernel():
            out[nv.thread_id.x] = function(x[nv.thread_id.x])

        kernel()

    out = np.zeros(len(x), dtype or x.dtype)
    if compile_only:
        return apply.compile(x, out).ptx
    apply(x, out)
    return out


def masked(x):
    text = "lop3.b32 $0, $1, $2, $3, $4;"
    operands = x, 0x000F000F, 0xE400E400, 0xEA
    return nv.asm(
        text, "=r,r,r,r,n", *operands, dtype=nv.u32, simulate=lambda a, b, c, _: a & b | c
    )


def test_literals_take_their_neighbours_type(device):
    np.testing.assert_array_equal(each_element(masked, BITS), BITS & 0x000F000F | 0xE400E400)


def test_the_text_reaches_the_ptx_and_is_assembled():
    assert ", 234;" in each_element(masked, BITS, compile_only=True)


def test_a_function_of_single_numbers_is_called_for_each_thread(device):
    def leading_zeros(x):
        def count(x):
            if x == 0:
                return 32
            return 32 - int(x).bit_length()

        return nv.asm("clz.b32 %0, %1;", "=r,r", x, simulate=count)

    x = BITS >> np.arange(64, dtype=np.uint32) % 32
    assert each_element(leading_zeros, x).tolist() == [32 - n.bit_length() for n in x.tolist()]


def test_functions_of_traced_code_run_as_plain_python(device):
    def ones_plus_zeros(x):
        def ones(x):
            return sum(int(x) >> bit & 1 for bit in range(300))

        def zeros(x):
            total = 32
            for _ in range(ones(x)):
                total -= 1
            return total

        pair = (lambda x: max(ones(x), 0), lambda x: max(zeros(x), 0))
        set_bits = nv.asm("popc.b32 $0, $1;", "=r,r", x, simulate=pair[0])
        text = "not.b32 $0, $1; popc.b32 $0, $0;"
        return 100 * set_bits + nv.asm(text, "=r,r", x, simulate=pair[1])

    wanted = [99 * n.bit_count() + 32 for n in BITS.tolist()]
    assert each_element(ones_plus_zeros, BITS).tolist() == wanted


def test_each_use_keeps_the_values_that_its_function_saw(device):
    def add_up(x):
        for step in (1, 20, 300):
            x = nv.asm(f"add.s32 $0, $1, {step};", "=r,r", x, simulate=lambda x: x + step)
        return x

    x = np.arange(32, dtype=np.int32)
    np.testing.assert_array_equal(each_element(add_up, x), x + 321)


def test_halves_predicates_and_tied_results(device):
    def double_if_positive(x):
        text = "@$2 add.f16 $0, $0, $0;"
        return nv.asm(
            text, "=h,0,b", x, x > 0, dtype=nv.f16, simulate=lambda x, p: np.where(p, x + x, x)
        )

    x = np.linspace(-4, 4, 32, dtype=np.float16)
    np.testing.assert_array_equal(each_element(double_if_positive, x), np.where(x > 0, 2 * x, x))
    assert "add.f16" in each_element(double_if_positive, x, compile_only=True)


def test_fragments_with_two_results(device):
    @nv.jit
    def split(x, low, high):
        @nv.kernel(grid=1, block=128)
        def kernel():
            words = nv.Fragment.load(nv.Layout.accumulator(64, 8), x)
            parts = nv.asm(
                "and.b32 $0, $2, $3; shr.u32 $1, $2, 16;",
                "=&r,=r,r,r",
                words,
                0xFFFF,
                dtype=(nv.u32, nv.u32),
                simulate=lambda x, mask: (x & mask, x >> 16),
            )
            parts[0].store(low)
            parts[1].store(high)

        kernel()

    x = np.resize(BITS[:61], (64, 8))
    low, high = np.zeros_like(x), np.zeros_like(x)
    split(x, low, high)
    np.testing.assert_array_equal(low, x & 0xFFFF)
    np.testing.assert_array_equal(high, x >> 16)
    assert split.compile(x, low, high).ptx.count(", 16;") >= 4


def test_the_simulator_refuses_by_name():
    with pytest.raises(nv.KernelError, match=r"brev\.b32.*simulate=") as caught:
        each_element(lambda x: nv.asm("brev.b32 $0, $1;", "=r,r", x), BITS)
    assert "brev.b32" in caught.value.line.text


@pytest.mark.parametrize(
    ("simulate", "said"),
    [
        (lambda x: x * 0.5, "for a result of i32"),
        (lambda x: (x, x), "gave 2 results"),
        (lambda x: None, "gave None"),
        (lambda: 1, "raised TypeError"),
    ],
)
def test_a_wrong_function_is_reported(simulate, said):
    with pytest.raises(nv.KernelError, match=said):
        each_element(lambda x: nv.asm("mov.b32 $0, $1;", "=r,r", x, simulate=simulate), BITS)


@pytest.mark.parametrize(
    ("text", "constraints", "keywords", "said"),
    [
        ("mov.b32 $0, $2;", "=r,r", {}, r"uses \$2"),
        ("mov.b32 $0, $1;", "=r,r,r", {}, "for 2 operands"),
        ("mov.b32 $0, $1;", "=r,q", {}, "'q' is not a constraint"),
        ("mov.b32 $0, $0;", "+r", {}, "a result's number for its first value"),
        ("mov.b32 $0, $1;", "r,=r", {}, "results go first"),
        ("mov.b32 $0, $1;", "=r,1", {}, "must name a result"),
        ("mov.b32 $0, $1;", "=r,l", {}, r"operand \$1 of nv.asm is u32"),
        ("mov.b32 $0, $1;", "=r,n", {}, "takes a Python int"),
        ("mov.b32 $0, $1;", "=r,r", {"dtype": nv.f16}, r"result \$0 of nv.asm is f16"),
        ("mov.b32 $0, $1;", "=r,r", {"dtype": (nv.i32, nv.i32)}, "name 1 results"),
        ("mov.b32 $0, $1;", "=r,r", {"simulate": 3}, "must be a function"),
    ],
)
def test_bad_statements_are_refused(text, constraints, keywords, said):
    with pytest.raises(nv.TraceError, match=said) as caught:
        each_element(lambda x: nv.asm(text, constraints, x, **keywords), BITS)
    assert "nv.asm" in caught.value.line.text


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("ld.shared.u32 $0, [$1];", r"ld\.shared\.u32 .* indexing"),
        ("mov.b32 $0, $1; bar.sync 0;", r"bar\.sync .*nv\.sync_block"),
        ("{ .reg .pred p; again: @!p red.shared::cta.add.u32 [$1], 1; }", r"red\.shared::cta"),
        ("// first; second\n /* ; */ fence.acq_rel.gpu;", r"nv\.fence\("),
        ("cp.async.wait_all;", r"cp\.async\.wait_all"),
        ("suld.b.1d.b32.trap $0, [surface, {$1}];", r"suld\.b"),
    ],
)
def test_no_function_stands_for_memory_or_order(text, said):
    with pytest.raises(nv.KernelError, match=f"cannot check.*{said}"):
        each_element(lambda x: nv.asm(text, "=r,r", x, simulate=lambda x: x), BITS)


def test_hints_and_comments_touch_no_memory():
    text = "/* ld [x] */ prefetch.global.L2 [0]; mov.b32 $0, $1; // bar.sync"
    assert (each_element(lambda x: nv.asm(text, "=r,r", x, simulate=abs), BITS) == BITS).all()


def lanes_like(x):
    def simulate(x):
        return (x[:, None] == x) @ (1 << np.arange(32))

    return nv.asm("match.any.sync.b32 $0, $1, -1;", "=r,r", x, dtype=nv.u32, simulate=simulate)


def test_an_instruction_of_a_whole_warp(device):
    x = np.append(np.arange(32) % 2, np.arange(32) // 16).astype(np.uint32)
    expected = [0x55555555, 0xAAAAAAAA] * 16 + [0xFFFF] * 16 + [0xFFFF0000] * 16
    assert each_element(lanes_like, x).tolist() == expected


def test_it_needs_all_its_lanes():
    with pytest.raises(nv.KernelError, match="all 32 lanes"):
        each_element(lambda x: lanes_like(x) if x % 2 else x, BITS)


def test_ptxas_errors_point_to_the_line():
    def wrong(x):
        return nv.asm("twiddle.b32 $0, $1, $oops;", "=r,r", x)

    with pytest.raises(nv.CompileError, match="twiddle") as caught:
        each_element(wrong, BITS, compile_only=True)
    assert "twiddle" in caught.value.line.text


AS_LIBRARY = """
import numpy as np, nvdsl as nv
from nvdsl.call import stored_traces
stored_traces._is_library = lambda function: True

@nv.jit
def seven(out):
    @nv.kernel(grid=1, block=1)
    def kernel():
        out[0] = nv.asm("mov.b32 $0, 7;", "=r", simulate=lambda: 7)
    kernel()

seven(out := np.zeros(1, np.int32))
print(out[0])
"""


def test_a_stored_trace_is_simulated_in_a_new_process(tmp_path, cache_dir):
    (script := tmp_path / "script.py").write_text(AS_LIBRARY)
    for _ in range(2):
        assert subprocess.check_output([sys.executable, script], text=True) == "7\n"
