"""Random programs on fragments give what NumPy gives, and the checker stays silent."""

import pytest

from .generator import Program

pytestmark = pytest.mark.filterwarnings("ignore::nvdsl.PerformanceWarning")


@pytest.mark.parametrize("seed", range(20))
def test_program(device, seed):
    Program(seed).check()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 60))
def test_more_programs(device, seed):
    Program(seed).check()
