"""The checker agrees with the manual's axioms on generated programs, and the card with both."""

import pytest

import nvdsl as nv

from .generator import generate
from .suite import report_of

QUICK = range(32)


def disagreements(seeds):
    found = []
    for seed in seeds:
        program = generate(seed)
        report = report_of(program.as_litmus(), program.races)
        if not isinstance(report, nv.RaceError if program.races else type(None)):
            found.append(f"seed {seed} races: {program.races}\n{program}\nThe checker: {report}")
    return "\n\n".join(found)


def test_the_programs_are_varied():
    programs = list(map(generate, QUICK))
    assert 0.3 < sum(program.races for program in programs) / len(programs) < 0.7
    assert len({step.kind for program in programs for step in program.steps}) == 13


def test_the_checker_agrees_with_the_model():
    assert not disagreements(QUICK)


@pytest.mark.slow
def test_the_checker_agrees_on_many_more():
    assert not disagreements(range(QUICK.stop, 160))


@pytest.mark.gpu
@pytest.mark.parametrize("disputed", [False, True])
@pytest.mark.parametrize("first", range(0, 100, 20))
def test_what_the_checker_passes_is_right_on_a_card(first, disputed, monkeypatch):
    cupy = pytest.importorskip("cupy")
    programs = [generate(seed, disputed=disputed).as_litmus() for seed in range(first, first + 20)]
    with monkeypatch.context() as patch:
        patch.setenv("NVDSL_DEVICE", "sim")
        passed = [program for program in programs if report_of(program, True) is None]
    assert passed or disputed
    failures = [program.run(True, teams=128, launches=100, library=cupy) for program in passed]
    assert not any(failures)
