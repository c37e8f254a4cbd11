"""Programs written against a release keep working, so the public API may only grow."""

import pytest

from . import surface


def test_nothing_is_removed_or_changed():
    assert sorted(surface.recorded() - surface.current()) == []


def test_what_is_new_is_recorded():
    assert sorted(surface.current() - surface.recorded()) == [], "If it is meant to last, run tests/api/surface.py"


@pytest.mark.parametrize(
    ("changed", "is_compatible"),
    [
        (lambda a, b=1, c=2: None, True),
        (lambda a, b=1, *, c: None, False),
        (lambda a, c=2, b=1: None, False),
        (lambda a, b=2: None, False),
        (lambda a, *, b=1: None, False),
        (lambda x, b=1: None, False),
        (lambda a: None, False),
    ],
)
def test_the_snapshot_tells_growth_from_breakage(changed, is_compatible):
    before, after = (set(surface.parameters("f", function)) for function in (lambda a, b=1: None, changed))
    assert (before <= after) == is_compatible
