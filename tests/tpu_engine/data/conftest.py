import pytest

from tests.tpu_engine.data.workshop import Workshop, make_model


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def shop(tmp_path, chat_model):
    return Workshop(tmp_path, chat_model)
