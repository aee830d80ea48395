import pytest


def slow(*values):
    """A case that `make test-full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def quick_only_for(quick, names):
    """Parameters of which `make test` runs those in `quick`, and `make test-full` the rest."""
    assert set(quick) <= set(names)
    return [name if name in quick else slow(name) for name in names]


def extra(*values):
    """A case that `make test-extra` runs, because a case that stays in CI runs nearly the same code."""
    return pytest.param(*values, marks=[pytest.mark.full, pytest.mark.extra])


def extra_for(chosen, names):
    assert set(chosen) <= set(names)
    return [extra(name) if name in chosen else name for name in names]
