"""The checker catches the tuned GEMM with any one wait, fence, arrive, count or parity wrong."""

from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl.kernels.matmul import api
from nvdsl.kernels.matmul.config import Config
from nvdsl.sim import Simulator

from .mutants import mutated, mutations

# With the tiles that one cluster must do, so that each consumer has two.
SCHEDULES = {
    "ping-pong": (Config(128, 192, ping_pong=True, cluster=(2, 1)), 4),
    "cooperative": (Config(128, 256, cluster=(2, 1)), 2),
}
K = 320  # more than a lap of the ring


def harmless(all_mutations):
    """The producer's closing waits, except the last.

    It waits once for each stage, so that no peer signals a block that has exited. Each thread
    releases the stages in ring order, so its release of the last follows all its others.
    """
    return [
        (name, number, change, text)
        for name, number, change, text in all_mutations
        if (name, change) == ("nvvm.mbarrier.try_wait.parity", "drop") and ".drain()" in text
    ][:-1]


@pytest.mark.parametrize(("config", "tiles"), SCHEDULES.values(), ids=SCHEDULES)
def test_every_mutant_is_caught(config, tiles, gemm_on_few_blocks, monkeypatch):
    m, n = tiles * config.rows * config.cluster[0], config.columns * config.cluster[1]
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (rows, K)).astype(bfloat16) for rows in (m, n))
    out, launch, sources = np.zeros((m, n), bfloat16), Simulator.launch, []

    def run(edit):
        def launch_edited(simulator, step):
            sources.append(step.kernel.source)
            kernel = replace(step.kernel, source=edit(step.kernel.source))
            launch(simulator, replace(step, kernel=kernel))

        monkeypatch.setattr(Simulator, "launch", launch_edited)
        api.run(a, b.T, out, (), None, config)

    run(lambda source: source)
    assert (out == (a.astype(np.float32) @ b.T.astype(np.float32)).astype(bfloat16)).all()

    all_mutations, survivors = mutations(sources[0]), []
    for mutation in all_mutations:
        try:
            run(lambda source: mutated(source, *mutation[:3]))
        except (nv.DeadlockError, nv.RaceError, nv.KernelError, nv.LimitError) as error:
            assert "does not know" not in str(error)
        else:
            survivors.append(mutation)
    assert len(all_mutations) > 50
    assert survivors == harmless(all_mutations)
