"""Tuning results on disk: one JSON file for each function, card and kind of call.

They are kept apart from the compile cache, and every later release reads them. So `FORMAT` and
what goes into a key change only together with a migration.
"""

from __future__ import annotations

import dataclasses
import hashlib
import inspect
import json
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nvdsl.core import settings

FORMAT = 2


class Record(NamedTuple):
    position: int  # of the winner among the configurations
    candidates: list[object]


def spelled(constant: Any) -> Any:
    """A constant as JSON, for people to read. Format 1 was keyed on it, so it must not change."""
    try:
        return _spelled(constant)
    except (LookupError, RecursionError, TypeError, ValueError):  # a cycle, or an odd __getattr__
        return type(constant).__qualname__


def _spelled(constant: Any) -> Any:
    if isinstance(constant, Mapping):
        return {str(key): _spelled(item) for key, item in constant.items()}
    if isinstance(constant, (tuple, list)):
        return list(map(_spelled, constant))
    if isinstance(constant, (set, frozenset)):
        return sorted(map(_spelled, constant), key=repr)
    if constant is None or isinstance(constant, (bool, int, float, str)):
        return constant
    if inspect.isfunction(function := inspect.unwrap(constant)):
        return [function.__qualname__, _source_digest(function)]
    if dataclasses.is_dataclass(constant) and type(constant).__module__.split(".")[0] != "nvdsl":
        return {f.name: _spelled(getattr(constant, f.name)) for f in dataclasses.fields(constant)}
    if type(constant).__repr__ is object.__repr__:
        return [type(constant).__qualname__, _spelled(getattr(constant, "__dict__", None))]
    return repr(constant)


def _source_digest(function: Any) -> str:
    try:
        text = inspect.getsource(function).encode()
    except OSError:
        text = function.__code__.co_code
    return hashlib.sha256(text).hexdigest()[:16]


def _path(key: Any) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return settings.tuning_dir() / f"{digest[:32]}.json"


def recall(key: object, configs: Sequence[object], version: int = FORMAT) -> Record | None:
    """The result that is stored in this format, if any. A damaged file only costs a new search."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(_path(key).read_text())
        if record["format"] == version:
            spellings = list(map(spelled, configs))
            position = spellings.index(record["winner"]) if version == 1 else record["position"]
            return Record(range(len(configs)).index(position), record["candidates"])
    return None


def remember(key: object, keywords: object, configs: Sequence[object], result: Record) -> None:
    path = _path(key)
    record = {
        "format": FORMAT,
        "key": key,
        "keywords": spelled(keywords),
        "winner": spelled(configs[result.position]),
        **result._asdict(),
    }
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor, temporary = tempfile.mkstemp(".tmp", dir=path.parent)
        with open(descriptor, "w") as file:
            json.dump(record, file, indent=1)
        os.replace(temporary, path)
    except OSError as error:
        warnings.warn(f"nvdsl cannot keep a tuning result: {error}", stacklevel=2)
