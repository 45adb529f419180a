"""Run the suite in child processes, so that a fault or a hang costs one row and not the run."""

from __future__ import annotations

import importlib
import multiprocessing
import re
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

import torch

from nvdsl.bench.case import OURS, Case
from nvdsl.bench.measure import measure, reason
from nvdsl.bench.results import ResultRow
from nvdsl.core import settings
from nvdsl.core.errors import DeviceError

PATIENCE_SECONDS = 90  # for compiling ahead, and for one contender of one row
_MOST_COMPILERS = 16  # each holds a CUDA context, and a row's arrays
_PROCESSES = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


@dataclass(frozen=True)
class Selection:
    """Cases hold closures, so each process makes its own from this."""

    families: Sequence[str]
    pattern: str

    def __call__(self) -> list[Case]:
        modules = [importlib.import_module(f"nvdsl.bench.{family}") for family in self.families]
        cases = [case for module in modules for case in module.cases()]
        return [case for case in cases if re.search(self.pattern, case.name)]


def _compile_share(cases: Callable[[], list[Case]], share: slice) -> None:
    for case in cases()[share]:
        for call in (case.contenders[OURS], *case.optional.values()):
            with suppress(Exception):  # it is reported when the row is measured
                call(*case.arguments())
        torch.cuda.empty_cache()


def compile_ahead(cases: Callable[[], list[Case]], jobs: int) -> None:
    """Call everything that compiles, side by side, to fill the disk caches."""
    settings.override("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    count = min(jobs, _MOST_COMPILERS, len(cases()))
    if count < 2:
        return
    shares = [slice(first, None, count) for first in range(count)]
    children = [_PROCESSES.Process(target=_compile_share, args=(cases, s)) for s in shares]
    deadline = time.monotonic() + PATIENCE_SECONDS
    try:
        for child in children:
            child.start()
        for child in children:
            child.join(max(deadline - time.monotonic(), 0))
    finally:
        for child in children:
            if child.is_alive():
                child.kill()
                child.join()


@dataclass(frozen=True)
class _Failure:
    reason: str


def _measure_from(
    cases: Callable[[], list[Case]],
    first: int,
    rounds: int,
    chained: bool,
    barred: dict[str, dict[str, str]],
    parent: Connection,
) -> None:
    """Send the name of each contender whose turn begins, and each finished row."""
    for number, case in list(enumerate(cases()))[first:]:
        parent.send(OURS)
        try:
            torch.manual_seed(number)
            parent.send(measure(case, rounds, chained, barred.get(case.group, {}), parent.send))
        except Exception as error:
            traceback.print_exc()
            parent.send(_Failure(reason(error)))
            return


def _receive(child: Connection) -> str | ResultRow | _Failure:
    try:
        if child.poll(PATIENCE_SECONDS):
            return child.recv()
    except EOFError:
        return _Failure("its process died")
    return _Failure(f"it did not finish in {PATIENCE_SECONDS} s")


def rows(cases: Callable[[], list[Case]], rounds: int, chained: bool) -> Iterator[ResultRow]:
    """A row for each case. An optional peer that ends a process sits out the rest of its group."""
    listed, done = cases(), 0
    barred: dict[str, dict[str, str]] = defaultdict(dict)
    while done < len(listed):
        receiver, sender = _PROCESSES.Pipe(duplex=False)
        work = cases, done, rounds, chained, barred, sender
        child, running = _PROCESSES.Process(target=_measure_from, args=work), None
        child.start()
        sender.close()
        try:
            while done < len(listed):
                message, case = _receive(receiver), listed[done]
                if isinstance(message, str):
                    running = message
                elif isinstance(message, ResultRow):
                    done += 1
                    yield message
                elif running is None:
                    raise DeviceError(f"the suite could not start: {message.reason}")
                elif running in case.optional:
                    barred[case.group][running] = f"{message.reason}, at {case.name}"
                    break
                else:
                    done += 1
                    why = {running: message.reason}
                    yield ResultRow(case.name, case.group, case.work, case.unit, left_out=why)
                    break
        finally:
            child.kill()
            child.join()
            receiver.close()
