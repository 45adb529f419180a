"""The disk cache. Whatever goes wrong with it, the only effect is that something is rebuilt.

An entry is one file, written by rename: a SHA-256 of its key and body, then the body, which is
JSON. Keys cover nvdsl's own source, so no version reads another's entries.
"""

from __future__ import annotations

import base64
import dataclasses
import hashlib
import importlib.util
import json
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from nvdsl.core import dtypes, program, settings
from nvdsl.core.errors import PACKAGE_DIR, SourceLine

T = TypeVar("T")

FORMAT = "v1"
_DIGEST_BYTES = 32
_OWN_FILE = re.compile(r"[0-9a-f]{64}(\.\w+\.tmp)?")
_DTYPES = {dtype.name: dtype for dtype in (*dtypes.ALL, dtypes.index)}


def _source_digest() -> str:
    digest = hashlib.sha256()
    for file in sorted(Path(PACKAGE_DIR).rglob("*.py")):
        with suppress(OSError):
            digest.update(file.read_bytes())
    return digest.hexdigest()


# Taken at import, so that it describes the code that runs even if the files change later.
_SOURCE = _source_digest()


def file_identity(path: str | Path) -> str:
    """Changes when a tool is replaced, and costs no subprocess."""
    status = os.stat(path)
    return f"{os.path.realpath(path)} {status.st_size} {status.st_mtime_ns}"


@cache
def _mlir_identity() -> str:
    files: list[Path] = []
    for package, pattern in (("mlir", "_mlir_libs/*MLIRPythonCAPI*"), ("llvm", "lib/libLLVM.*")):
        spec = importlib.util.find_spec(package)
        for folder in (spec and spec.submodule_search_locations) or ():
            files += sorted(Path(folder).glob(pattern))
    return "\n".join(file_identity(file) for file in files if file.exists())


def cached(inputs: Iterable[object], build: Callable[[], T], classes: Iterable[type] = ()) -> T:
    """What `build` returns, stored under the `repr` of everything that it depends on.

    It may be made of JSON's scalars, bytes, tuples, dictionaries with string keys, dtypes, the
    dataclasses of `nvdsl.core.program` and those in `classes`.
    """
    key = hashlib.sha256(repr((_SOURCE, _mlir_identity(), *inputs)).encode()).hexdigest()
    limit = settings.cache_bytes()
    try:
        path = settings.cache_dir() / FORMAT / key
    except RuntimeError:  # no home directory
        return build()
    with suppress(OSError, ValueError, KeyError, TypeError, zlib.error):
        known: list[Any] = [
            *classes,
            SourceLine,
            *filter(dataclasses.is_dataclass, vars(program).values()),
        ]
        return _decode(json.loads(_read(path)), {kind.__name__: kind for kind in known})
    value = build()
    if limit:
        with suppress(OSError):
            _write(path, json.dumps(_encode(value)).encode())
        with suppress(OSError):
            _evict(limit)
    return value


def _checksum(path: Path, body: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + body).digest()


def _read(path: Path) -> bytes:
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        # An entry is code that will run, so nobody else may have been able to write it.
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(path)
        checksum, body = file.read(_DIGEST_BYTES), file.read()
    if checksum != _checksum(path, body):
        raise ValueError(f"{path} is damaged")
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return zlib.decompress(body)


def _write(path: Path, data: bytes) -> None:
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    body = zlib.compress(data, level=1)
    descriptor, temporary = tempfile.mkstemp(".tmp", f"{path.name}.", path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, body) + body)
        os.replace(temporary, path)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def entries() -> list[tuple[int, int, str]]:
    """The last use, size and path of each file, those that a killed writer left among them."""
    files = []
    with suppress(FileNotFoundError), os.scandir(settings.cache_dir() / FORMAT) as found:
        for entry in found:
            with suppress(FileNotFoundError):
                if _OWN_FILE.fullmatch(entry.name):
                    status = entry.stat()
                    files.append((status.st_mtime_ns, status.st_size, entry.path))
    return files


def clear() -> None:
    """Remove nvdsl's files, and nothing else that the folder may hold."""
    _evict(-1)


def _evict(limit: int) -> None:
    """Remove the least recently used files."""
    for _, size, path in sorted(entries(), reverse=True):
        limit -= size
        if limit < 0:
            with suppress(FileNotFoundError):
                os.unlink(path)


def _encode(value: object) -> object:
    if isinstance(value, (tuple, list)):
        return [_encode(item) for item in value]
    if isinstance(value, dtypes.DType):
        return {"dtype": value.name}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item) for key, item in value.items()}}
    if dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        return {type(value).__name__: _encode(fields)}
    return value


def _decode(data: Any, classes: dict[str, Any]) -> Any:
    if isinstance(data, list):
        return tuple([_decode(item, classes) for item in data])
    if not isinstance(data, dict):
        return data
    ((tag, content),) = data.items()
    if tag == "dtype":
        return _DTYPES[content]
    if tag == "bytes":
        return base64.b64decode(content)
    if tag == "dict":
        return {key: _decode(item, classes) for key, item in content.items()}
    return classes[tag](*_decode(content, classes))
