import jax
import pytest


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """A tiny model's program runs once or twice, so optimising it is all cost."""
    jax.config.update("jax_disable_most_optimizations", "real" not in request.node.name)
    yield
    jax.config.update("jax_disable_most_optimizations", False)
