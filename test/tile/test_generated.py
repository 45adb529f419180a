"""Random programs give what NumPy gives, and the checker stays silent."""

import pytest

from .generator import Program
from .nests import Nest

pytestmark = pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")


@pytest.mark.parametrize("seed", range(20))
def test_program(device, seed):
    Program(seed).check()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 60))
def test_more_programs(device, seed):
    Program(seed).check()


@pytest.mark.parametrize("seed", range(10))
def test_nest(device, seed):
    Nest(seed).check()


def test_consumers_alternate_while_both_overlapped_multiplies_read_one_stage(device):
    nest = Nest(0)
    nest.options = {"ping_pong": "tiles", "block": 128, "specialise": True, "cluster": 1}
    vars(nest).update(jobs=3, steps=4, b="copy", c="b", stages=2, extra=None, overlap=True)
    nest.check()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(10, 50))
def test_more_nests(device, seed):
    Nest(seed).check()
