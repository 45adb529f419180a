"""All the litmus tests, and what the checker says of each."""

import nvdsl as nv

from . import counts, idioms, lanes, launches, proxies, reads, scopes, values
from .harness import SUITE

TOPICS = {
    module.__name__.rpartition(".")[2]: module.__doc__
    for module in (scopes, counts, proxies, lanes, reads, values, launches, idioms)
}
ALL = sorted(SUITE.values(), key=lambda test: list(TOPICS).index(test.topic))


def report_of(test, broken):
    """The simulator's error, or None."""
    try:
        failures = test.run(broken)
    except nv.Error as error:
        return error
    assert broken or not failures, f"{test.name} computes a wrong result"
    return None
