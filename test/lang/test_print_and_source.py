"""`print`, `assert`, and kernels that come from somewhere other than a file."""

import importlib
import linecache
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import nvdsl as nv

from .helpers import compiled, run

KERNEL = """
import numpy as np, nvdsl as nv

@nv.jit
def fill(out):
    @nv.kernel(grid=1, block=4)
    def kernel():
        t = nv.thread_id.x
        {statement}
    kernel()

out = np.zeros(4, np.int32)
fill(out)
print(out)
"""


def python(*arguments, script=None):
    done = subprocess.run(
        [sys.executable, *arguments], input=script, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def test_print(device, capfd):
    def body(x, big):
        t = nv.thread_id.x
        if t == 1:
            print("100%", t - 2, big, x[0], (t, t > 0), x.load(), sep="|")
            print(f"{x[1]:7.3f} {t + 254:#x} {t:03d} {t.astype(nv.u64) << 63}")

    run(body, np.float16([0.5, -2.25]), 2**40, threads=2)
    assert capfd.readouterr().out.splitlines() == [
        "100%|-1|1099511627776|0.5|(1, 1)|[0.5, -2.25]",
        " -2.250 0xff 001 9223372036854775808",
    ]


def test_an_assertion_names_its_thread_and_line():
    def body(x):
        assert x[nv.thread_id.x] > 0, "x must be positive"

    run(body, np.ones(4), threads=4)
    with pytest.raises(nv.KernelError, match=r"(?s)thread 2: x must be positive.*assert x"):
        run(body, np.array([1.0, 1, 0, 1]), threads=4)
    assert "__assertfail" in compiled(body, np.ones(4)).ptx


@pytest.mark.gpu
def test_an_assertion_fails_on_the_gpu(tmp_path):
    path = tmp_path / "failing.py"  # in its own process, since it ends the CUDA context
    path.write_text(KERNEL.format(statement="assert t != 2, 'not two'"))
    said = python(str(path))
    assert "not two" in said and "DeviceError" in said


def test_a_notebook_cell_is_rewritten_and_may_be_edited(device, monkeypatch, capsys):
    for number, limit in enumerate((2, 1)):
        name, text = (
            f"<cell {number}>",
            KERNEL.format(statement=f"out[t] = 7 if t < {limit} else 1"),
        )
        # This is how IPython keeps the source of a cell.
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        exec(compile(text, name, "exec"), {"__name__": "__main__"})
    assert capsys.readouterr().out == "[7 7 1 1]\n[7 1 1 1]\n"


@pytest.mark.parametrize(
    "statement",
    [
        "if t: out[t] = t",
        "for i in nv.range(t): out[t] = t",
        "print(t)",
        "out[t] = (t > 0) is True",
    ],
)
def test_without_source_the_error_says_why(statement):
    with pytest.raises(nv.TraceError, match="source"):
        exec(
            compile(KERNEL.format(statement=statement), "<typed>", "exec"), {"__name__": "__main__"}
        )


def test_the_interactive_prompt_runs_a_kernel_without_branches():
    script = KERNEL.format(statement="out[t] = nv.where(t < 2, 7, 1)")
    assert "[7 7 1 1]" in python("-i", script=script)


def test_lambdas_on_one_line_are_told_apart():
    functions = [lambda a, b: a - b, lambda a, b: b - a, lambda a, b: -a, lambda a, b: ~a]

    def body(out):
        for i, function in enumerate(functions):
            out[i] = function(nv.thread_id.x + 5, 2)

    out = np.zeros(4, np.int32)
    run(body, out)
    assert out.tolist() == [3, -3, -5, -6]


def test_the_interactive_prompt_runs_a_branch_or_says_why_not():
    said = python("-i", script=KERNEL.format(statement="out[t] = 7 if t < 2 else 1"))
    assert ("[7 7 1 1]" if sys.version_info >= (3, 13) else "Python keeps none for <stdin>") in said


def test_a_printed_f_string_shows_values_in_every_form(device, capfd):
    def body(x):
        t = nv.thread_id.x
        print(f"{t=} {t!r} {(t, 'a')} {x.load()}", sep=None)

    run(body, np.int32([1, 2]))
    assert capfd.readouterr().out == "t=0 0 (0, 'a') [1, 2]\n"


MODULE = """
def body(out):
    assert out[0] < 5
    if out[0] > 0:
        out[1] = 1
        out[2] = 2
"""


def loaded(path, monkeypatch):
    monkeypatch.syspath_prepend(path)
    monkeypatch.delitem(sys.modules, "test_loaded", raising=False)
    return importlib.import_module("test_loaded").body  # pytest rewrites a module of this name


@pytest.mark.parametrize(
    "edit", [("= 1", "= 3"), ("< 5", "< 0"), ("        out[2]", "    out[2]"), ("out):", "out")]
)
@pytest.mark.parametrize("assertion", ["assert", "_ ="])
def test_edited_source_is_not_traced(tmp_path, monkeypatch, edit, assertion):
    path, text = tmp_path / "test_loaded.py", MODULE.replace("assert", assertion)
    path.write_text(text)
    body = loaded(tmp_path, monkeypatch)
    path.write_text(text.replace(*edit))
    with pytest.raises(nv.TraceError, match="does not match the code that is running"):
        run(body, np.zeros(3))


def test_source_comes_from_the_loader(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "modules.zip", "w") as archive:
        archive.writestr("test_loaded.py", MODULE)
    out = np.array([1, 0, 0])
    run(loaded(tmp_path / "modules.zip", monkeypatch), out)
    assert out.tolist() == [1, 1, 2]
