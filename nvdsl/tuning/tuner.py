"""Find the fastest of a function's configurations, once for each card and kind of call."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from nvdsl import settings, timing
from nvdsl.compiler.binary import build_side_by_side
from nvdsl.errors import ArgumentError, CompileError, DeviceError, LimitError
from nvdsl.jit import Jit, replay
from nvdsl.lang.entry import is_tracing
from nvdsl.program import ArrayType
from nvdsl.runtime.calls import is_capturing
from nvdsl.runtime.interception import PlannedCall
from nvdsl.runtime.signature import Argument, regroup
from nvdsl.tuning import store
from nvdsl.tuning.trials import Trial

_ROUNDS, _GRAPH_SECONDS = 7, 0.005


@dataclass
class _Candidate:
    config: dict[str, Any]
    call: PlannedCall | None = None
    dropped: str | None = None
    microseconds: float | None = None


def _kind(argument: Argument) -> Any:
    """What of an argument picks a result. A dynamic extent counts by its power of two."""
    kind = argument.type
    if not isinstance(kind, ArrayType):
        return None if kind is None else kind.name
    array = argument.value
    extents = zip(kind.shape, array.shape, strict=True)
    shape = [
        1 << (actual - 1).bit_length() if known is None else known for known, actual in extents
    ]
    return [kind.dtype.name, shape, [stride == 1 for stride in array.strides]]


class Tuned:
    """A `jit` function that supplies some of its own keywords."""

    def __init__(
        self, function: Jit, configs: Iterable[Mapping[str, Any]], tolerance: float | None
    ) -> None:
        if not isinstance(function, Jit):
            raise ArgumentError(
                f"autotune takes a function decorated with nv.jit, not {function!r}"
            )
        given = list(configs)
        if not given or not all(isinstance(config, Mapping) for config in given):
            raise ArgumentError(f"configs is {given!r}; it must hold at least one dict of keywords")
        functools.update_wrapper(self, function, updated=())
        self._function, self._tolerance = function, tolerance
        self._configs = [dict(config) for config in given]
        self._identity = {
            "function": store.spelled(function),
            "configs": store.spelled(self._configs),
        }
        self._winners: dict[str, dict[str, Any]] = {}
        self._lock = threading.RLock()
        self._call = replay(self._run)

    def __call__(self, /, *args: Any, **keywords: Any) -> None:
        self._call(*args, **keywords)

    def _run(self, /, *args: Any, **keywords: Any) -> None:
        self._function(*args, **keywords, **self.best(*args, **keywords))

    def best(self, /, *args: Any, **keywords: Any) -> dict[str, Any]:
        """The keywords that such a call uses. It searches if need be, and changes no array."""
        if both := keywords.keys() & {name for config in self._configs for name in config}:
            raise ArgumentError(f"the keyword {min(both)} is given, but is also being tuned")
        if is_tracing() or settings.print_ir():
            return dict(self._configs[0])
        request = self._function._request(args, keywords, to_run=True)
        card = request.device and request.device.name
        call = {
            "arguments": list(map(_kind, request.arguments)),
            "keywords": store.spelled(keywords),
        }
        key, brief = {**self._identity, "card": card, **call}, repr((card, call))
        with self._lock:
            if brief not in self._winners:
                known, spellings = card and store.recall(key), self._identity["configs"]
                if known is not None and known in spellings:
                    self._winners[brief] = self._configs[spellings.index(known)]
                else:
                    self._winners[brief] = self._search(key, request, args, keywords)
            return dict(self._winners[brief])

    def _say(self, news: str) -> None:
        print(f"nvdsl: tuning {self._identity['function'][0]}: {news}", file=sys.stderr, flush=True)

    def _search(self, key: Any, request: Any, args: Any, keywords: Any) -> dict[str, Any]:
        device = request.device
        if device is not None and is_capturing(device, request.arguments):
            raise DeviceError("a function cannot be tuned inside a CUDA graph; call it once before")
        candidates = [_Candidate(config) for config in self._configs]
        self._say(f"compiling {len(candidates)} candidates")
        self._compile(candidates, args, keywords, to_cubin=device is not None)
        if all(candidate.dropped for candidate in candidates):
            reasons = "".join(f"\n  {each.config}: {each.dropped}" for each in candidates)
            raise LimitError(f"no configuration fits:{reasons}")

        with nullcontext() if device is None else _cupy().cuda.Device(device.ordinal):
            trial = Trial(request.arguments, on_gpu=device is not None)
            copies = regroup(request.nesting, iter(trial.arguments))

            def runner(candidate: _Candidate) -> Callable[..., None]:
                return lambda *_: self._function(*copies, **keywords, **candidate.config)

            self._check(candidates, trial, runner)
            left = [candidate for candidate in candidates if not candidate.dropped]
            if device is None:
                self._say(f"the simulator cannot time, so {left[0].config} is used")
                return left[0].config
            contenders = {str(i): runner(candidate) for i, candidate in enumerate(left)}
            times = timing.compare(
                contenders, [trial.arguments], rounds=_ROUNDS, graph_seconds=_GRAPH_SECONDS
            )
        for candidate, time in zip(left, times.values(), strict=True):
            candidate.microseconds = time.seconds * 1e6
        winner = min(left, key=lambda candidate: candidate.microseconds or 0)
        self._say(f"{winner.config} wins, at {winner.microseconds:.1f} us")
        table = [
            {
                "config": store.spelled(c.config),
                "microseconds": c.microseconds,
                "dropped": c.dropped,
            }
            for c in candidates
        ]
        store.remember(key, store.spelled(winner.config), table)
        return winner.config

    def _compile(
        self, candidates: list[_Candidate], args: Any, keywords: Any, to_cubin: bool
    ) -> None:
        for candidate in candidates:
            try:
                candidate.call = self._function._plan_call(args, keywords | candidate.config)
            except LimitError as error:
                candidate.dropped = error.message
        built = [
            (c, kernel) for c in candidates if c.call for kernel in c.call.build.kernels.values()
        ]
        if to_cubin:
            failures: list[CompileError | None] = build_side_by_side(
                [kernel for _, kernel in built]
            )
            for (candidate, _), failure in zip(built, failures, strict=True):
                candidate.dropped = candidate.dropped or (failure.message if failure else None)

    def _check(self, candidates: list[_Candidate], trial: Trial, runner: Any) -> None:
        """Drop those that disagree with the first that fits."""
        expected = None
        for number, candidate in enumerate(candidates, 1):
            if candidate.call and not candidate.dropped:
                found = trial.outcome(runner(candidate))
                if expected is None:
                    again = trial.spoil_finished(found, candidate.call.plan.written)
                    expected = trial.outcome(runner(candidate)) if again else found
                elif difference := trial.difference(found, expected, self._tolerance):
                    candidate.dropped = f"{difference} from the first candidate's"
                    warnings.warn(
                        f"{candidate.config} is rejected: {candidate.dropped}", stacklevel=2
                    )
            self._say(
                f"{number}/{len(candidates)} {candidate.config}: {candidate.dropped or 'runs'}"
            )


def _cupy() -> Any:
    import cupy

    return cupy


def autotune(
    configs: Iterable[Mapping[str, Any]], *, tolerance: float | None = None
) -> Callable[[Jit], Tuned]:
    """Decorate a `jit` function, so that it runs with the fastest of some sets of keywords.

    The first call of each kind searches, on copies of the arrays, and the winner is kept on disk.
    Candidates that break a limit are skipped. The first that fits defines the right result, and
    one that differs from it by more than `tolerance`, relatively, is rejected.
    """
    given = list(configs)
    return lambda function: Tuned(function, given, tolerance)
