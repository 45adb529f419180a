"""Write the API reference from the docstrings, and draw the diagrams."""

import inspect
import re
from functools import cached_property
from pathlib import Path
from types import UnionType

import nvdsl as nv
from nvdsl import kernels, timing
from nvdsl.core.dtypes import DType

DOCS = Path(__file__).resolve().parent
INTRODUCTION = """\
The names on this page, those of `nvdsl.compat`, the [command line](cli.md) and the
[settings](runtime.md#settings) are public, and keep working in later releases. Every other
module is private. `docs/generate.py` writes this page from the source.
[Types](types.md) explains the aliases and protocols in the signatures."""
COLOURS = "#f4b6b6 #f7d3a1 #f3eaa0 #bfe3b4 #a8e0dc #b0cdf0 #cdbcf0 #f0bde0".split()
# Users get these from other calls, and never construct them.
RETURNED = {
    "Accumulator",
    "Array",
    "Compiled",
    "DType",
    "Jit",
    "Mbarrier",
    "Number",
    "Stage",
    "Tile",
    "Tuned",
}
SPELLINGS = {
    r"\b(nv|dtypes|nvdsl[\w.]*)\.(?=[A-Z])": "",
    r"\bArrayArgument\b|\bMemref\[Fragment\]": "Array",
    r"<[^<>]*?(\w+) at 0x\w+>|<built-in function (\w+)>": r"\1\2",
}


class Verbatim(str):
    __repr__ = str.__str__


def as_written(annotation):
    return Verbatim(annotation) if isinstance(annotation, str) else annotation


def respelled(text):
    for pattern, replacement in SPELLINGS.items():
        text = re.sub(pattern, replacement, text)
    return text


def signature(name, function, *, is_method=False):
    found = inspect.signature(function)
    parameters = list(found.parameters.values())[is_method:]
    parameters = [each.replace(annotation=as_written(each.annotation)) for each in parameters]
    result = found.empty if inspect.isclass(function) else as_written(found.return_annotation)
    return name + respelled(str(inspect.Signature(parameters, return_annotation=result)))


def attributes(cls):
    """Its own, and those of its private bases."""
    found = dict(vars(cls))
    for base in cls.__mro__[1:]:
        if not base.__module__.startswith("nvdsl.") or base.__name__ in nv.__all__:
            break
        found |= {name: member for name, member in vars(base).items() if name not in found}
    return found


def members(cls):
    for name, member in attributes(cls).items():
        is_property = isinstance(member, (property, cached_property))
        if name[0] != "_" and (is_property or inspect.isroutine(member)) and inspect.getdoc(member):
            if is_property:
                getter = member.fget if isinstance(member, property) else member.func
                title = signature(name, getter, is_method=True).replace("() ->", ":", 1)
            else:
                title = signature(name, getattr(cls, name), is_method=inspect.isfunction(member))
            title = title.replace("-> Result", "-> Self" if cls is nv.Number else "-> Fragment")
            if not title.endswith("NoReturn"):
                yield f"- `{title}`: {' '.join(inspect.getdoc(member).split())}"


def entry(name, item, *, constructed=True):
    if not item.__doc__:  # getdoc would give its base class's
        raise ValueError(f"{name} is public, so it needs a docstring")
    is_error = inspect.isclass(item) and issubclass(item, Exception)
    is_enum = hasattr(item, "__members__")
    callable_ = constructed and callable(item) and not is_error and not is_enum
    yield f"### `{signature(name, item) if callable_ else name}`\n\n{inspect.getdoc(item)}"
    if inspect.isclass(item) and (listed := "\n".join(members(item))):
        yield listed


def public(module):
    names = getattr(module, "__all__", None) or [n for n in vars(module) if n[0] != "_"]
    names = [*names, "range"] if module is nv else names
    found = ((name, getattr(module, name)) for name in sorted(names, key=str.lower))
    return [
        (name, item)
        for name, item in found
        if not (inspect.ismodule(item) or isinstance(item, UnionType))
    ]


def api_reference():
    parts = ["# API reference", INTRODUCTION]
    for module in (nv, nv.tile, kernels, nv.arrays, timing):
        parts.append(f"## {module.__name__}")
        items = public(module)
        if constants := [name for name, item in items if isinstance(item, (DType, int))]:
            parts.append(
                "Types and constants: " + ", ".join(f"`{name}`" for name in constants) + "."
            )
        for name, item in items:
            parts += (
                [] if name in constants else entry(name, item, constructed=name not in RETURNED)
            )
    return "\n\n".join(parts) + "\n"


def text(x, y, words, anchor="middle"):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'


def cell(x, y, width, height, colour, words):
    box = f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}" stroke="#fff"/>'
    return box + text(x + width // 2, y + height // 2 + 4, words)


def picture(width, height, shapes):
    frame = f'width="{width}" height="{height}"'
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {frame} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([start, f'<rect {frame} fill="#fff"/>', *shapes, "</svg>\n"])


def swizzle():
    shapes = [text(250, 16, "128-byte swizzle: which piece of the row lies in each 4 banks")]
    for row in range(8):
        shapes.append(text(50, 44 + 22 * row, f"row {row}", "end"))
        for place in range(8):
            shapes.append(
                cell(58 + 48 * place, 28 + 22 * row, 48, 22, COLOURS[place ^ row], place ^ row)
            )
    return picture(460, 214, shapes)


def accumulator():
    layout = nv.Layout.accumulator(64, 16)
    shapes = [
        text(280, 16, "The lanes of warp 0. Warp w has rows 16w on, and columns repeat every 8")
    ]
    for lane in range(32):
        top, left = lane // 4, lane % 4 * 2
        for down, across in layout.positions:
            x, y = 58 + 30 * (left + across), 28 + 18 * (top + down)
            shapes.append(cell(x, y, 30, 18, COLOURS[lane % 4 * 2], lane))
    shapes += [text(50, 41 + 18 * row, f"row {row}", "end") for row in range(16)]
    return picture(560, 326, shapes)


def ring():
    stages = [
        ("being multiplied", "wait() returned", COLOURS[3]),
        ("full", "commit(), bytes landed", COLOURS[5]),
        ("being loaded", "acquire() returned", COLOURS[1]),
        ("free", "release() by all", "#e4e4e4"),
    ]
    shapes = [text(95, 18, "consumers →"), text(395, 18, "producer →")]
    for i, (state, cause, colour) in enumerate(stages):
        shapes += [
            cell(20 + 150 * i, 26, 150, 40, colour, f"{i}: {state}"),
            text(95 + 150 * i, 84, cause),
        ]
    shapes.append('<path d="M620 46h12v56H8V46h12" fill="none" stroke="#555"/>')
    shapes.append(text(320, 118, "each lap flips the parity that the barriers are awaited with"))
    return picture(640, 128, shapes)


def generated():
    drawings = {f"images/{draw.__name__}.svg": draw() for draw in (swizzle, accumulator, ring)}
    return {"api.md": api_reference(), **drawings}


if __name__ == "__main__":
    for name, content in generated().items():
        (DOCS / name).write_text(content)
