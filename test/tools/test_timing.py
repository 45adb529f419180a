import gc
from types import SimpleNamespace

from nvdsl import timing


def test_no_garbage_is_collected_during_a_capture():
    collecting = []
    timer = SimpleNamespace(capture=lambda work: work(), run=lambda graphs: [0.01] * len(graphs))
    timing._sized_graph(timer, lambda: collecting.append(gc.isenabled()), [()], 0.02)
    assert collecting and not any(collecting)
    assert gc.isenabled()
