"""The checker reports each broken form and no corrected one, and the card agrees with it."""

import re

import pytest

import nvdsl as nv

from . import card, table
from .suite import ALL, report_of

ONE_LINE = ("peer_has_exited", "same_value")  # an exit has no line, and a line may race with itself
EACH = [pytest.param(t, id=t.name, marks=[pytest.mark.slow] if t.slow else []) for t in ALL]


@pytest.mark.parametrize("test", EACH)
def test_the_broken_form_is_reported(test):
    report = report_of(test, broken=True)
    assert isinstance(report, test.error)
    places = re.findall(r"at \S+litmus\S+\.py:\d+", str(report))
    has_two = test.error is nv.RaceError and test.topic != "launches" and test.name not in ONE_LINE
    assert len(places) >= (2 if has_two else 1)
    assert re.search(test.advice, str(report))


@pytest.mark.parametrize("test", EACH)
def test_the_corrected_form_is_silent(test):
    assert report_of(test, broken=False) is None


@pytest.mark.gpu
@pytest.mark.parametrize("test", ALL, ids=lambda test: test.name)
def test_the_corrected_form_never_fails_on_a_card(test):
    pytest.importorskip("cupy")
    assert not table.went_wrong(card.stress_here(test, broken=False, launches=100))


def test_the_docs_have_the_recorded_verdicts():
    record, page = table.read_record(), table.PAGE.read_text()
    assert table.wrong_corrected_forms(record) == []
    for test in ALL:
        (row,) = re.findall(rf"^\| `{test.name}` .*", page, re.MULTILINE)
        if outcome := record["stress"].get(test.label(True)):
            assert outcome.replace("/", " of ") in row
