"""The disk cache gives back what was stored, or else builds again."""

import errno
import os
import stat

import pytest

from nvdsl.compiler import cache
from nvdsl.core import dtypes
from nvdsl.core.errors import SourceLine
from nvdsl.core.program import Parameter, Program, SharedBuffer

from .programs import kernel_of

KERNEL = kernel_of(
    Parameter("array", dtypes.u8, 2),
    Parameter("scalar", dtypes.index),
    shared=(SharedBuffer("full", 0, 8, "mbarriers", SourceLine("k.py", 3)),),
)
VALUE = (Program("f", "host", {"m": KERNEL}, 32), b"\0\xff", float("inf"), None)


def was_built(key="key", value=VALUE):
    builds = []
    assert cache.cached([key], lambda: builds.append(1) or value) == value
    return bool(builds)


def entries(cache_dir):
    return sorted((cache_dir / cache.FORMAT).iterdir())


def test_a_hit_needs_the_same_inputs_and_the_same_nvdsl(cache_dir, monkeypatch):
    assert [was_built(), was_built(), was_built("other")] == [True, False, True]
    monkeypatch.setattr(cache, "_SOURCE", "edited")
    assert was_built()


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:40] + b"?" + data[41:]]
)
def test_a_damaged_entry_is_rebuilt(cache_dir, damage):
    was_built()
    (entry,) = entries(cache_dir)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [was_built(), was_built()] == [True, False]


def test_an_entry_under_another_name_is_not_used(cache_dir):
    was_built("a", "first"), was_built("b", "second")
    one, other = entries(cache_dir)
    one.write_bytes(other.read_bytes())
    assert was_built("a", "first") != was_built("b", "second")


def test_entries_are_private_and_others_are_not_trusted(cache_dir):
    was_built()
    (entry,) = entries(cache_dir)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_dir, entry)] == [0o700, 0o600]
    entry.chmod(0o666)
    assert was_built()


def test_a_folder_that_cannot_be_made(cache_dir):
    cache_dir.write_text("a file")
    assert was_built() and was_built()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_leaves_nothing(cache_dir, monkeypatch, code):
    def fail(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "replace", fail)
    assert was_built() and not entries(cache_dir)


def test_the_least_recently_used_entries_go(cache_dir, monkeypatch):
    monkeypatch.setenv("NVDSL_CACHE_MB", "1")
    large = os.urandom(400_000)
    was_built("a", large), was_built("b", large)
    stranger = cache_dir / cache.FORMAT / "notes.txt"
    stranger.write_text("not nvdsl's")
    for path in entries(cache_dir):
        os.utime(path, (1, 1))
    was_built("a", large), was_built("c", large)
    assert [was_built(key, large) for key in "acb"] == [False, False, True]
    assert stranger.exists()
