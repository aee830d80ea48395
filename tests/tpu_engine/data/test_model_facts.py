import json

import pytest

from tests.tpu_engine.models import cases
from tpu_engine.data.model_facts import has_encoder
from tpu_engine.models.families import architecture
from tpu_engine.models.spec.config import read_config


@pytest.mark.parametrize("family", cases.FAMILIES)
def test_data_knows_which_families_have_an_encoder(tmp_path, family):
    (tmp_path / "config.json").write_text(json.dumps(cases.FAMILIES[family]))
    arch = architecture(read_config(str(tmp_path / "config.json")))
    assert has_encoder(cases.FAMILIES[family]) == bool(arch.encoder)
