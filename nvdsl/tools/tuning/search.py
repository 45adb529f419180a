"""Compile, check and time a function's configurations for one call."""

from __future__ import annotations

import hashlib
import importlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, lru_cache

from nvdsl import timing
from nvdsl.call.calls import is_capturing
from nvdsl.call.jit import Jit
from nvdsl.compiler.binary import build_side_by_side
from nvdsl.core.errors import DeviceError, LimitError
from nvdsl.emit.context import readable
from nvdsl.runtime.build import PlannedCall
from nvdsl.runtime.host.signature import regroup
from nvdsl.tools.tuning import store
from nvdsl.tools.tuning.trials import Trial

_ROUNDS, _GRAPH_SECONDS = 7, 0.005


@dataclass
class _Candidate:
    position: int
    config: Mapping[str, object]
    call: PlannedCall | None = None
    dropped: str | None = None
    microseconds: float | None = None


@lru_cache(maxsize=1024)
def _digest(traced: bytes) -> str:
    """Of the IR without its locations, so that moving a file changes nothing."""
    return hashlib.sha256(readable(traced).encode()).hexdigest()


class Search:
    """Traces only what it is asked about. Without `to_run`, the caller's call is only planned."""

    def __init__(
        self,
        function: Jit,
        configs: Sequence[Mapping[str, object]],
        args: tuple[object, ...],
        keywords: dict[str, object],
        tolerance: float | None,
        to_run: bool,
    ) -> None:
        self._function, self._args, self._tolerance = function, args, tolerance
        self._candidates = [_Candidate(*each) for each in enumerate(configs)]
        self._request = function._request(args, keywords, to_run=to_run)
        self._device = self._request.device
        self.name = getattr(function, "__qualname__", "a function")
        self.arguments, self.keywords = self._request.arguments, keywords
        self.card = self._device.name if self._device else None
        self.only_plans = not to_run and self._device is None

    def fits(self, position: int) -> bool:
        """Whether a configuration is within every limit for this call."""
        candidate = self._candidates[position]
        if not candidate.call and not candidate.dropped:
            keywords = {**self.keywords, **candidate.config}
            try:
                candidate.call = self._function._plan_call(self._args, keywords)
            except LimitError as error:
                candidate.dropped = error.message
        return not candidate.dropped

    def _fitting(self) -> list[_Candidate]:
        left = [each for each in self._candidates if self.fits(each.position)]
        if not left:
            reasons = "".join(f"\n  {each.config}: {each.dropped}" for each in self._candidates)
            raise LimitError(f"no configuration fits:{reasons}")
        return left

    def first_that_fits(self) -> int:
        return self._fitting()[0].position

    @cached_property
    def traces(self) -> str:
        """A digest of every candidate's IR."""
        texts = [(c.position, _digest(c.call.build.traced)) for c in self._fitting() if c.call]
        return hashlib.sha256(ascii(texts).encode()).hexdigest()

    def verify(self, position: int) -> bool:
        """Whether a configuration fits, and agrees with the first that does."""
        pair = [self._candidates[i] for i in sorted({self.first_that_fits(), position})]
        with self._trial() as trial:
            self._say(f"checking {pair[-1].config}, which an earlier release stored")
            self._compile(pair)
            if not any(each.dropped for each in pair):
                self._check(pair, trial)
        return not any(each.dropped for each in pair)

    def run(self) -> store.Record:
        with self._trial() as trial:
            self._say(f"compiling {len(self._candidates)} candidates")
            self._compile(self._fitting())
            self._check(self._candidates, trial)
            left = self._fitting()
            if self._device is None:
                winner = left[0]
                self._say(f"the simulator cannot time, so {winner.config} is used")
            else:
                winner = self._fastest(left, trial)
                self._say(f"{winner.config} wins, at {winner.microseconds:.1f} us")
        table: list[object] = [
            {
                "config": store.spelled(c.config),
                "microseconds": c.microseconds,
                "dropped": c.dropped,
            }
            for c in self._candidates
        ]
        return store.Record(winner.position, table)

    def _say(self, news: str) -> None:
        print(f"nvdsl: tuning {self.name}: {news}", file=sys.stderr, flush=True)

    @contextmanager
    def _trial(self) -> Iterator[Trial]:
        device = self._device
        if device is not None and is_capturing(device, self.arguments):
            raise DeviceError("a function cannot be tuned inside a CUDA graph; call it once before")
        with (
            importlib.import_module("cupy").cuda.Device(device.ordinal) if device else nullcontext()
        ):
            yield Trial(self.arguments, on_gpu=device is not None)

    def _runner(self, candidate: _Candidate, trial: Trial) -> Callable[..., None]:
        copies = regroup(self._request.nesting, iter(trial.arguments))
        return lambda *_: self._function(*copies, **self.keywords, **candidate.config)

    def _compile(self, candidates: Sequence[_Candidate]) -> None:
        if self._device is None:
            return
        built = [(c, each) for c in candidates if c.call for each in c.call.build.kernels.values()]
        failures = build_side_by_side([kernel for _, kernel in built])
        for (candidate, _), failure in zip(built, failures, strict=True):
            candidate.dropped = candidate.dropped or (failure.message if failure else None)

    def _check(self, candidates: Sequence[_Candidate], trial: Trial) -> None:
        """Drop those that disagree with the first that fits."""
        expected = None
        for number, candidate in enumerate(candidates, 1):
            if candidate.call and not candidate.dropped:
                run = self._runner(candidate, trial)
                found = trial.outcome(run)
                if expected is None:
                    again = trial.spoil_finished(found, candidate.call.written_buffers)
                    expected = trial.outcome(run) if again else found
                elif difference := trial.difference(found, expected, self._tolerance):
                    candidate.dropped = f"{difference} from the first candidate's"
                    warnings.warn(
                        f"{candidate.config} is rejected: {candidate.dropped}", stacklevel=2
                    )
            self._say(
                f"{number}/{len(candidates)} {candidate.config}: {candidate.dropped or 'runs'}"
            )

    def _fastest(self, candidates: Sequence[_Candidate], trial: Trial) -> _Candidate:
        contenders = {str(each.position): self._runner(each, trial) for each in candidates}
        times = timing.compare(
            contenders, [trial.arguments], rounds=_ROUNDS, graph_seconds=_GRAPH_SECONDS
        )
        # A speedup is measured in turns with the first, so it is free of the clock's drift.
        first = times[str(candidates[0].position)].seconds
        for candidate in candidates:
            candidate.microseconds = 1e6 * first / times[str(candidate.position)].speedup
        return min(candidates, key=lambda candidate: candidate.microseconds or 0)
