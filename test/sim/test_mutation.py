"""The checker catches the tuned GEMM with any one wait, fence, arrive, count or parity wrong."""

from dataclasses import replace

import numpy as np
from ml_dtypes import bfloat16

import nvdsl as nv
from nvdsl.kernels.matmul import api
from nvdsl.kernels.matmul.config import Config
from nvdsl.sim import Simulator

from .mutants import mutated, mutations

# The configuration for large matrices. One cluster does two tiles, each over a lap of the ring.
CONFIG, (M, N, K) = Config(128, 256, cluster=(2, 1)), (512, 256, 320)


def harmless(all_mutations):
    """The producer's closing waits, except the last.

    It waits once for each stage, so that no peer signals a block that has exited. Each thread
    releases the stages in ring order, so its release of the last follows all its others.
    """
    return [
        (name, number, change, text)
        for name, number, change, text in all_mutations
        if (name, change) == ("nvvm.mbarrier.try_wait.parity", "drop") and "ring.drain()" in text
    ][:-1]


def test_every_mutant_is_caught(monkeypatch):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-2, 3, (rows, K)).astype(bfloat16) for rows in (M, N))
    out, launch, sources = np.zeros((M, N), bfloat16), Simulator.launch, []
    monkeypatch.setattr(Simulator, "multiprocessors", 2)

    def run(edit):
        def launch_edited(simulator, step):
            sources.append(step.kernel.source)
            kernel = replace(step.kernel, source=edit(step.kernel.source))
            launch(simulator, replace(step, kernel=kernel))

        monkeypatch.setattr(Simulator, "launch", launch_edited)
        api.run(a, b.T, out, (), None, CONFIG)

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
