"""Sweeps that are too long to run whole without a GPU's host."""

import pytest


def sweep(cases, usual=(), sample=()):
    """`usual` cases always run, a `sample` of each kind with the slow tests, the rest on a GPU."""
    assert all(case in cases for case in (*usual, *sample))

    def marks(case):
        if case in usual:
            return []
        return [pytest.mark.slow] if case in sample else [pytest.mark.slow, pytest.mark.gpu]

    return [pytest.param(case, marks=marks(case)) for case in cases]
