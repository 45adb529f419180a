import gc
from contextlib import nullcontext
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest

from nvdsl import timing


class Card:
    """Kernels take the milliseconds that they are given, times a slowness that may grow."""

    def __init__(self):
        self.now, self.slowness, self.drift = 0, 1, 1
        self.captured, self.replayed = [], []

    def kernel(self, name, milliseconds):
        return lambda *arguments: self.captured.append((name, milliseconds, arguments))

    def capture(self, work):
        self.captured = kernels = []
        work()
        self.captured = []

        def replay():
            self.replayed.append(kernels)
            self.now += self.slowness * sum(milliseconds for _, milliseconds, _ in kernels)
            self.slowness *= self.drift

        return replay

    def event(self):
        times = []
        return SimpleNamespace(
            times=times, record=lambda: times.append(self.now), synchronize=lambda: None
        )


@pytest.fixture
def card(monkeypatch):
    card = Card()
    timer = timing._Timer(
        card.capture, card.event, lambda a, b: b.times[0] - a.times[0], card.kernel("small", 1)
    )
    monkeypatch.setattr(timing, "gpu_name", lambda: "a card")
    for name in ("_torch_timer", "_cupy_timer"):
        monkeypatch.setattr(timing, name, lambda: nullcontext(timer))
    return card


def test_a_small_kernel_precedes_every_call_and_counts(card):
    times = timing.compare({"a": card.kernel("a", 4), "b": card.kernel("b", 1)}, [(0,), (1,)])
    lap = [("small", 1, ()), ("b", 1, (0,)), ("small", 1, ()), ("b", 1, (1,))]
    assert card.replayed[-1] == 5 * lap
    assert (times["a"].seconds, times["b"].seconds) == pytest.approx((0.005, 0.002))
    assert (times["a"].speedup, times["b"].speedup) == pytest.approx((1, 2.5))


def test_chained_calls_have_nothing_between_them(card):
    times = timing.compare({"a": card.kernel("a", 4), "b": card.kernel("b", 1)}, chained=True)
    assert {name for graph in card.replayed for name, _, _ in graph} == {"a", "b"}
    assert times["b"].speedup == pytest.approx(4)


def test_each_alternates_with_the_first_so_that_drift_cancels(card):
    card.drift = 1.01
    times = timing.compare({name: card.kernel(name, 1) for name in "abc"}, rounds=5)
    turns = "".join(name for name, _ in groupby(graph[-1][0] for graph in card.replayed))
    assert turns.endswith("ab" * 7 + "ac" * 7)
    assert times["c"].seconds > 1.1 * times["b"].seconds
    assert times["c"].speedup == pytest.approx(times["b"].speedup) == pytest.approx(1 / 1.01)


def test_one_contender_is_timed_alone(card):
    times = timing.compare({"absent": None, "a": card.kernel("a", 3)}, rounds=3)
    assert list(times) == ["a"] and times["a"].rounds == pytest.approx((0.004,) * 3)


def test_the_small_kernel_for_cupy_is_an_ordinary_launch(device):
    flag = np.zeros(1, "i4")
    timing._set_flag(flag)
    assert flag[0] == 1 and "griddepcontrol" not in timing._set_flag.compile(flag).lowered


def test_no_garbage_is_collected_from_the_start_of_a_capture_to_its_end():
    events, kept = [], []

    def allocate():
        kept.append([[] for _ in range(2 * gc.get_threshold()[0])])

    def capture(work):
        events.append("start")
        allocate()
        work()
        allocate()
        events.append("end")

    def collected(phase, info):
        events.append("collection")

    timer = SimpleNamespace(capture=capture, run=lambda graphs: [0.01] * len(graphs))
    gc.callbacks.append(collected)
    try:
        timing._sized_graph(timer, allocate, [()], 0.02, chained=True)
    finally:
        gc.callbacks.remove(collected)
    assert [events[i + 1] for i, event in enumerate(events) if event == "start"] == ["end", "end"]
    assert "collection" in events
    assert gc.isenabled()
