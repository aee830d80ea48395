import pytest


def quick_only_for(quick, names):
    """Parameters of which `make test` runs those in `quick`, and `make test-full` the rest."""
    assert set(quick) <= set(names)
    return [name if name in quick else pytest.param(name, marks=pytest.mark.full) for name in names]
