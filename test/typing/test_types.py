"""What a type checker, and so an editor, knows in a user's file."""

import gc
import os
import re
from pathlib import Path

import pytest

build = pytest.importorskip("mypy.build")

from mypy import main, nodes, types  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]
SAMPLE = Path(__file__).with_name("sample.py")
CHAPTERS = sorted((ROOT / "chapters").rglob("[0-9]*.py"))
PUBLIC_MODULES = ("nvdsl", "nvdsl.tile", "nvdsl.kernels", "nvdsl.arrays", "nvdsl.timing")
SPECIAL_METHODS = re.compile(r"__(init|call|getitem|setitem|iter|enter|getattr|r?matmul)__")
# These pass the user's own values through, whatever they are.
TAKE_ANYTHING = {"nvdsl.timing.rotation"}


@pytest.fixture(scope="module")
def checked():
    flags = ["--allow-untyped-defs", "--follow-imports=silent", f"--cache-dir={os.devnull}"]
    files = map(str, [SAMPLE, *CHAPTERS])
    sources, options = main.process_options(
        [f"--config-file={ROOT / 'pyproject.toml'}", *flags, *files]
    )
    options.mypy_path = [str(ROOT)]
    thresholds = gc.get_threshold()
    yield build.build(sources, options)
    gc.set_threshold(*thresholds)  # mypy raises them


def errors_in(checked, path):
    found = (re.match(r"(.*?):(\d+): error: (.*)", line) for line in checked.errors)
    return {int(m[2]): m[3] for m in found if m and Path(m[1]).resolve() == path}


def parts(kind):
    """`kind`, and the types that it is made of."""
    yield (kind := types.get_proper_type(kind))
    if isinstance(kind, types.CallableType):
        inner = [kind.ret_type, *([] if kind.is_ellipsis_args else kind.arg_types)]
    elif isinstance(kind, (types.Overloaded, types.UnionType, types.TupleType)):
        inner = kind.items
    elif isinstance(kind, types.Instance) and not kind.type.fullname.startswith(
        ("numpy", "builtins.slice")
    ):
        inner = kind.args
    else:
        inner = []
    for each in inner:
        if not (isinstance(each, types.TypeAliasType) and each.is_recursive):
            yield from parts(each)


def is_any(kind):
    """MLIR's and torch's classes are named, though mypy does not look into them here."""
    while isinstance(kind, types.AnyType) and kind.source_any:
        kind = kind.source_any
    return isinstance(kind, types.AnyType) and not kind.missing_import_name


def public_names_with_any(checked):
    """Follow the public names, and the members of every class that they take or give."""
    pending, seen, found = [], set(), set()
    for module in PUBLIC_MODULES:
        names = pytest.importorskip(module).__all__ + ["range"] * (module == "nvdsl")
        pending += [checked.files[module].names[name].node for name in names]
    while pending:
        node = pending.pop()
        if node in seen or not node.fullname.startswith("nvdsl."):
            continue
        seen.add(node)
        if isinstance(node, nodes.TypeInfo):
            pending += node.mro
            for name, symbol in node.names.items():
                if symbol.node and (name[0] != "_" or SPECIAL_METHODS.fullmatch(name)):
                    pending.append(symbol.node)
            found |= {f"{node.fullname}.__getattr__"} if "__getattr__" in node.names else set()
        elif kind := getattr(node, "type", None) or getattr(node, "target", None):
            for part in parts(kind):
                if is_any(part):
                    found.add(node.fullname)
                elif isinstance(part, types.Instance) and not is_internal(part.type):
                    pending.append(part.type)
    return found


def is_internal(cls):
    """What values refer to, but only nvdsl calls."""
    return cls.module_name == "nvdsl.lang.trace" or cls.fullname == "nvdsl.lang.protocols.Indexer"


def test_what_mypy_sees(checked):
    """One test, so that one worker pays for mypy."""
    lines = enumerate(SAMPLE.read_text().splitlines(), 1)
    marked = {number for number, line in lines if line.endswith("# error")}
    reported = errors_in(checked, SAMPLE)
    problems = [f"sample.py:{number} is not reported" for number in marked - set(reported)]
    problems += [f"sample.py:{n}: {text}" for n, text in reported.items() if n not in marked]
    for chapter in CHAPTERS:
        problems += [
            f"{chapter.name}:{n}: {text}" for n, text in errors_in(checked, chapter).items()
        ]
    problems += [f"{name} has Any" for name in public_names_with_any(checked) - TAKE_ANYTHING]
    assert not problems, "\n".join(sorted(problems))
