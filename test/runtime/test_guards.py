"""A guard must fail after any change that a trace could have seen, and hold otherwise."""

import collections
import contextlib
import dataclasses
import decimal
import enum
import functools
import os
import subprocess
import sys
import types
import typing
from fractions import Fraction

import numpy as np
import pytest

import nvdsl as nv
from nvdsl import kernels
from nvdsl.call import guards
from nvdsl.call.bindings import BindingWriter
from nvdsl.call.keys import constant_key
from nvdsl.core.errors import ArgumentError

PRELUDE = {"np": np, "os": os, "functools": functools, "contextlib": contextlib, "types": types}
CLASS = "class C:\n    n = 1\n    def get(self): return self.n * K\nK = 1\nc = C()\n"
FALLBACK = "def g():\n    try: return c.q\n    except AttributeError: return 0\n"
CACHED = "@functools.{}\ndef g(): return [1]\nfirst = g()"
ATTRDICT = "class D(dict): __getattr__ = dict.__getitem__\nd = D(a=1)"
CHANGES = {
    "global": ("N = 1", "N", "N = 2"),
    "type only": ("N = 1", "N", "N = 1.0"),
    "sign of zero": ("N = 0.0", "N", "N = -0.0"),
    "deleted": ("N = 1", "N", "del N"),
    "hidden builtin": ("", "abs(1)", "abs = min"),
    "nested code": ("N = 1", "[lambda: N for _ in 'x']", "N = 2"),
    "helper": ("def g(): return 1", "g()", "def g(): return 2"),
    "helper's global": ("N = 1\ndef g(): return N", "g()", "N = 2"),
    "helper's code": ("def g(): return 1", "g()", "g.__code__ = (lambda: 2).__code__"),
    "helper's default": ("L = [1]\ndef g(x=L): return x[0]", "g()", "L[0] = 2"),
    "closure": ("g = (lambda n: lambda: n)(1)", "g()", "g.__closure__[0].cell_contents = 2"),
    "function attribute": ("def g(): pass\ng.n = 1", "g.n", "g.n = 2"),
    "list item": ("L = [1, [2]]", "L", "L[1][0] = 3"),
    "list length": ("L = [1]", "L", "L.append(1)"),
    "list in a tuple": ("T = (1, [2])", "T", "T[1][0] = 3"),
    "dict value": ("D = {'a': 1}", "D", "D['a'] = 2"),
    "dict key": ("D = {'a': 1}", "D", "D['b'] = 2"),
    "bound builtin": ("D = {'a': 1}\nget = D.get", "get('a')", "D['a'] = 2"),
    "set": ("S = {1}", "S", "S.add(2)"),
    "array": ("A = np.zeros(3)", "A[0]", "A[0] = 1"),
    "bytearray": ("B = bytearray(3)", "B[0]", "B[0] = 1"),
    "namespace": ("n = types.SimpleNamespace(a=1)", "n.a", "n.a = 2"),
    "getattr": ("n = types.SimpleNamespace(a=1)", "getattr(n, 'a')", "n.a = 2"),
    "getattr's default": ("n = types.SimpleNamespace()", "getattr(n, 'a', 1)", "n.a = 2"),
    "getattr of an array": (
        "n = types.SimpleNamespace(a=np.ones(1))",
        "getattr(n, 'a')",
        "n.a[0] = 2",
    ),
    "hasattr": ("n = types.SimpleNamespace()", "hasattr(n, 'a')", "n.a = 2"),
    "module attribute": ("m = types.ModuleType('m')\nm.a = 1", "m.a", "m.a = 2"),
    "class attribute": (CLASS, "c.get()", "C.n = 2"),
    "hidden class attribute": (CLASS, "c.get()", "c.n = 2"),
    "subclass hides": (CLASS + "class D(C): pass", "D.n", "D.n = 2"),
    "method's global": (CLASS, "c.get()", "K = 2"),
    "bound method": (CLASS + "get = c.get", "get()", "c.n = 2"),
    "operator": ("K = 1\nclass C:\n    def __neg__(s): return K\nc = C()", "-c", "K = 2"),
    "property": ("K = 1\nclass C:\n    p = property(lambda s: K)\nc = C()", "c.p", "K = 2"),
    "slot": ("class C: __slots__ = ['n']\nc = C()\nc.n = 1", "c.n", "c.n = 2"),
    "partial": ("N = 1\ng = functools.partial(lambda x: N, 1)", "g()", "N = 2"),
    "decorated": ("N = 1\n@contextlib.contextmanager\ndef g(): yield N", "g()", "N = 2"),
    "list in a frozen library object": (
        "from nvdsl.timing import Timing\nt = Timing(1.0, 1.0, [1])",
        "t.rounds",
        "t.rounds[0] = 2",
    ),
    "environment": ("", "os.environ.get('TILE')", "os.environ['TILE'] = '64'"),
    "getenv by another name": ("e = os.getenv", "e('TILE')", "os.environ['TILE'] = '64'"),
    "attribute appears": (CLASS + FALLBACK, "g()", "c.q = 2"),
    "class attribute appears": (CLASS + FALLBACK, "g()", "C.q = 2"),
    "operator appears": (CLASS, "bool(c)", "C.__bool__ = lambda s: False"),
    "class replaced": (CLASS + "class D: n = 2", "c.n", "c.__class__ = D"),
    "base replaced": (
        CLASS + "class B: n = 2\nclass D(C): pass\nd = D()",
        "d.n",
        "D.__bases__ = (B,)",
    ),
    "metaclass": ("class M(type): n = 1\nclass C(metaclass=M): pass", "C.n", "M.n = 2"),
    "class method": (CLASS + "C.m = classmethod(lambda k: k.n)", "C.m()", "C.n = 2"),
    "super": (
        CLASS + "class D(C):\n    def get(s): return super().get()\nd = D()",
        "d.get()",
        "K = 2",
    ),
    "descriptor": (
        "class P:\n    def __get__(s, o, k): return s.v\np = P()\np.v = 1\nclass C: a = p\nc = C()",
        "c.a",
        "p.v = 2",
    ),
    "__getattr__": (
        "K = 1\nclass C:\n    def __getattr__(s, n): return K\nc = C()",
        "c.a",
        "K = 2",
    ),
    "attribute dict": (ATTRDICT, "d.a", "d['a'] = 2"),
    "format": (CLASS + "c.z = 1", "'{0.z}'.format(c)", "c.z = 2"),
    "getattr by another name": (CLASS + "c.z = 1\nh = getattr", "h(c, 'z')", "c.z = 2"),
    "vars": (CLASS + "c.z = 1", "vars(c)", "c.z = 2"),
    "namespace as text": ("n = types.SimpleNamespace(a=1)", "str(n)", "n.a = 2"),
    "key's type": ("D = {1: 1}", "D", "D.clear(); D[True] = 1"),
    "key's attribute": (CLASS + "D = {c: 1}", "[k.n for k in D]", "c.n = 2"),
    "dict order": ("D = {'a': 1, 'b': 1}", "D", "D['a'] = D.pop('a')"),
    "moved to the end": (
        "import collections\nD = collections.OrderedDict(a=1, b=1)",
        "D",
        "D.move_to_end('a')",
    ),
    "chain map": ("import collections\nD = {}\nM = collections.ChainMap(D)", "M", "D['a'] = 2"),
    "mapping proxy": ("D = {}\nM = types.MappingProxyType(D)", "M", "D['a'] = 2"),
    "long list": ("L = [0] * 30_000", "L", "L[-1] = 1"),
    "int with attributes": ("class I(int): pass\ni = I(1)\ni.a = 1", "i.a", "i.a = 2"),
    "enum's value": ("import enum\nclass E(enum.Enum): A = [1]", "E.A.value", "E.A.value[0] = 2"),
    "cleared cache": (CACHED.format("cache"), "g()", "g.cache_clear()"),
    "cached object": (CACHED.format("cache"), "g()", "first[0] = 2"),
    "object in a bounded cache": (CACHED.format("lru_cache(4)"), "g()", "first[0] = 2"),
    "context variable": (
        "import contextvars\nv = contextvars.ContextVar('v')",
        "v.get(0)",
        "v.set(1)",
    ),
    "library's constant": ("import string as s", "s.digits", "patch.setattr(s, 'digits', '')"),
    "library's list": ("import sys", "sys.argv[0]", "patch.setattr(sys, 'argv', ['x'])"),
    "getter": (CLASS + "import operator\ng = operator.attrgetter('n')", "g(c)", "C.n = 2"),
    "own +=": (
        "K = 1\nclass C(dict):\n    def __missing__(s, k): return K\nc = C()\ndef g(): c[0] += 1",
        "g()",
        "K = 2",
    ),
    "precision": (
        "import decimal\nD = decimal.Decimal(1)",
        "D / 3",
        "patch.setattr(decimal.getcontext(), 'prec', 2)",
    ),
    "new builtin": ("import builtins", "K", "patch.setattr(builtins, 'K', 1, raising=False)"),
    "method that a scheduler calls": (
        "import nvdsl\nK = 1\nclass S(nvdsl.Scheduler):\n    def work(s, job): return K",
        "S(1, 1)",
        "K = 2",
    ),
    "method that a loop calls": (
        "K = 1\nclass C:\n    def trace_loop(s, body, stopped): body(K)\nc = C()",
        "c",
        "K = 2",
    ),
    "method that ** calls": (
        "L = []\nclass C:\n    def keys(s): return L\nc = C()",
        "{**c}",
        "L.append(1)",
    ),
    "jit function's attribute": ("import nvdsl\ng = nvdsl.jit(len)\ng.n = 1", "g.n", "g.n = 2"),
    "cached function's attribute": ("g = functools.cache(len)\ng.n = 1", "g.n", "g.n = 2"),
    "generic alias": ("class C(list): n = 1\nA = C[int]", "A.n", "C.n = 2"),
    "registered subclass": (
        "import abc\nclass A(abc.ABC): pass",
        "isinstance(1, A)",
        "A.register(int)",
    ),
    "array's strides": ("A = np.zeros((2, 2))", "A.strides", "A.shape = (4,)"),
}
NON_CHANGES = {
    "equal number": ("N = 1000.5", "N", "N = 1000 + 0.5 * len('x')"),
    "unread global": ("N = M = 1", "N", "M = 2"),
    "unread attribute": ("n = types.SimpleNamespace(a=1, b=1)", "n.a", "n.b = 2"),
    "array read for its shape": ("A = np.zeros(1 << 20)", "A.shape", "A[0] = 1"),
    "cycle": ("L = []\nL.append(L)", "L", ""),
    "pure libraries": (
        "import math, itertools",
        "math.sqrt(np.prod(np.add(1, 2))), itertools.chain",
        "",
    ),
    "logging": ("import logging, sys\nlog = logging.getLogger()", "log.info(''), sys.stderr", ""),
    "list that is only added to": ("L = []", "L.append(1)", "L.append(2)"),
    "warning": ("import warnings", "warnings.warn('')", ""),
    "unread iterator": (CLASS + "c.rest = iter([])", "c.get()", "c.rest = None"),
    "named tuple": ("import typing\nclass T(typing.NamedTuple): a: int\nt = T(1)", "t, T(2).a", ""),
    "dataclass": (
        "import dataclasses as d\n@d.dataclass(frozen=True)\nclass T: a: int\nt = T(1)",
        "d.replace(t, a=2)",
        "",
    ),
    "enum": ("import enum\nclass E(enum.IntEnum): A = 1\ne = E.A", "e == E.A, E(1).name", ""),
    "abstract base": ("import abc\nclass C(abc.ABC): pass\nc = C()", "[c]", "c.other = 1"),
}
UNPROVABLE = {
    "large array": ("X = np.zeros(1 << 20)", "X[0]"),
    "array of objects": ("X = np.array([[], 1], object)", "X[0]"),
    "array's flags": ("X = np.zeros(2)", "X.flags.writeable"),
    "masked array": ("X = np.ma.zeros(2)", "X[0]"),
    "iterator": ("X = iter([1])", "next(X)"),
    "huge dict": ("X = dict.fromkeys(range(30_000))", "X"),
    "dict view": ("X = {}.values()", "sum(X)"),
    "globals": ("", "globals()['N']"),
    "eval": ("", "eval('N')"),
    "file": ("", "open('x').read()"),
    "path": ("import pathlib\nX = pathlib.Path('x')", "X.read_text()"),
    "array file": ("", "np.load('x')"),
    "clock": ("from time import time", "time()"),
    "date": ("import datetime", "datetime.date.today()"),
    "random": ("import random", "random.random()"),
    "NumPy's random": ("", "np.random.rand()"),
    "generator": ("X = np.random.default_rng()", "X.random()"),
    "thread-local": ("import threading\nX = threading.local()", "X.a"),
    "weak reference": ("import weakref\nX = weakref.ref(np)", "X().a"),
    "parser": ("import configparser\nX = configparser.ConfigParser()", "X.get('a', 'b')"),
    "single dispatch": ("X = functools.singledispatch(lambda x: 0)", "X(1)"),
    "modules": ("import sys", "sys.modules['m'].a"),
    "a function's globals": ("def g(): pass", "g.__globals__['N']"),
    "__getattribute__": ("class C:\n    def __getattribute__(s, n): 1 / 0\nX = C()", "X.a"),
}


def guard_after(setup, expression):
    scope = {**PRELUDE, "__name__": __name__}
    exec(f"{setup}\ndef f(): return {expression}", scope)
    return guards.record({"f": scope["f"]}), scope


@pytest.mark.parametrize("case", [*CHANGES, *NON_CHANGES])
def test_guards(case, monkeypatch):
    monkeypatch.setenv("TILE", "128")
    setup, expression, change = (CHANGES | NON_CHANGES)[case]
    guard, scope = guard_after(setup, expression)
    scope["patch"] = monkeypatch
    assert guard()
    exec(change, scope)
    assert guard() == (case in NON_CHANGES)


def test_a_module_imported_inside_the_function(monkeypatch):
    module = types.ModuleType("my_settings")
    module.TILE = 64
    monkeypatch.setitem(sys.modules, "my_settings", module)

    def f():
        from my_settings import TILE

        return TILE

    guard = guards.record({"f": f})
    assert guard()
    module.TILE = 128
    assert not guard()


@pytest.mark.parametrize("case", UNPROVABLE)
def test_what_cannot_be_compared_is_denied(case, caplog):
    caplog.set_level("INFO", "nvdsl")
    assert guard_after(*UNPROVABLE[case])[0] is guards.never
    assert "runs on every call" in caplog.text and "cannot be inspected" not in caplog.text


def test_a_torch_module_is_guarded_by_the_attributes_that_are_read():
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(layer := torch.nn.LayerNorm(4))
    guard = guards.record({"f": lambda: (layer.eps, layer.weight.shape, torch.float16)})
    assert guard()
    layer.weight = torch.nn.Parameter(torch.ones(5))
    assert not guard()
    assert guards.record({"f": lambda: net[0].eps}) is guards.never
    assert guards.record({"f": lambda: layer.weight[0]}) is guards.never


def test_an_ordinary_kernel_has_one_condition_for_each_name():
    _, scope = guard_after("import nvdsl as nv\nN = 1", "nv.cdiv(nv.thread_id.x, N), range(N)")
    search = guards.GuardSearch(fixed_caches=False)
    search.run({"f": scope["f"]})
    assert len(search.conditions) == 4  # its code, nv, N and range
    assert guards.record({"f": kernels.gemm, "dtype": nv.f16}) is guards.always


def test_a_keyword_that_is_compared_by_identity_with_its_twin():
    default = Config(1)

    def guard(config):
        return guards.record({guards.FUNCTION: lambda c: c is default, "c": config})

    assert guard(default) is guard(Config(1)) is guards.never
    assert guard(Config(2))()


def test_a_fingerprint_is_the_same_in_every_process():
    script = """
import sys
from nvdsl.call import guards
NAMES, K = {"a", "b", "c"}, int(sys.argv[1])
class C:
    def get(self): return K in {"x", "y", "z"}
def make(c): return lambda: (NAMES, c.get())
print(guards.fingerprint(make(C())))
"""
    first, moved, changed = (
        subprocess.check_output(
            [sys.executable, "-c", "\n" * seed + script, k],
            env=os.environ | {"PYTHONHASHSEED": str(seed)},
        )
        for seed, k in ((1, "1"), (2, "1"), (1, "2"))
    )
    assert first == moved != changed
    assert guards.fingerprint(scaler(2)) == guards.fingerprint(scaler(2))
    assert guards.fingerprint(scaler(2)) != guards.fingerprint(scaler(2.0))
    assert guards.fingerprint(scaler(iter([]))) is None


@dataclasses.dataclass
class Config:
    tile: object


def scaler(scale):
    return lambda x: x * scale


def test_constants_are_keyed_by_value_and_type():
    def values():
        numbers = [1, 1.0, True, np.int32(1), 0.0, -0.0, float("nan"), "1", None]
        groups = [(1,), [1], (1.0,), {"a": 1}, {"a": True}, Config(1), Config(1.0)]
        return [*numbers, *groups, scaler(2), scaler(2.0), functools.partial(max, 1)]

    keys = [constant_key(value) for value in values()]
    assert len(set(keys)) == len(keys)
    assert keys == [constant_key(value) for value in values()]


@dataclasses.dataclass
class Derived:
    scale: dataclasses.InitVar[int]
    ignored: int = dataclasses.field(default=0, compare=False)

    def __post_init__(self, scale):
        self.twice = 2 * scale


class AllEqual:
    __slots__ = ("n",)

    def __init__(self, n):
        self.n = n

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


class Pair(typing.NamedTuple):
    n: int


def tagged(kind, value, tag):
    instance = kind(value)
    instance.tag = tag
    return instance


def test_what_equality_ignores_is_in_the_key():
    subclasses = [(type("Sub", (type(v),), {}), v) for v in (1, 1.0, "a", (1,), [1], {"a": 1})]
    flag = enum.IntEnum("Flag", ["ON"])

    def values():
        yield from (Derived(1), Derived(2), Derived(1, 1), AllEqual(1), AllEqual(2))
        yield from (range(0, 1, 4), range(0, 2, 4), range(0), range(1, 1), 1, flag.ON)
        yield from map(decimal.Decimal, ("1", "1.0", "0", "-0"))
        yield from (Fraction(1), float("nan"), -float("nan"), 0j, -0j, (1,), Pair(1))
        yield from (np.timedelta64(1, "s"), np.timedelta64(1, "ms"))
        yield from ({"a": 1, "b": 2}, {"b": 2, "a": 1}, types.SimpleNamespace(a=1))
        yield from (collections.defaultdict(kind) for kind in (int, float))
        yield from (tagged(kind, value, tag) for kind, value in subclasses for tag in (1, 2))
        yield from (tagged(scaler, 1, tag) for tag in (1, 2))

    keys = [constant_key(value) for value in values()]
    assert len(set(keys)) == len(keys)
    assert keys == [constant_key(value) for value in values()]
    for position, value in enumerate(values()):
        writer = BindingWriter((), {})
        test = compile(writer.same("x", value), "test", "eval")
        passing = [i for i, x in enumerate(values()) if eval(test, writer._scope, {"x": x})]
        assert passing == [position]


def test_an_array_is_no_constant():
    with pytest.raises(ArgumentError, match="bias is an array passed by keyword"):
        constant_key(np.zeros(3), "bias")


def test_cupys_unbound_methods_are_not_trusted():
    cupy = pytest.importorskip("cupy")
    fill = cupy.ndarray.fill
    for function in (lambda x: fill(x, 0), lambda x: cupy.ndarray.fill(x, 0)):
        assert guards.record({guards.FUNCTION: function}) is guards.never
    assert guards.record({guards.FUNCTION: lambda x: isinstance(x, cupy.ndarray)})()
