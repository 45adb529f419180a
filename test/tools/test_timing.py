import gc
from types import SimpleNamespace

from nvdsl import timing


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
        timing._sized_graph(timer, allocate, [()], 0.02)
    finally:
        gc.callbacks.remove(collected)
    assert [events[i + 1] for i, event in enumerate(events) if event == "start"] == ["end", "end"]
    assert "collection" in events
    assert gc.isenabled()
