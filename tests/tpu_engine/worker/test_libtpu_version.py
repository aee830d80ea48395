"""A host's libtpu is held against the version that JAX asks for, before JAX loads it."""

import pytest

from tpu_engine.errors import BadInput
from tpu_engine.hardware import chips
from tpu_engine.worker import startup


@pytest.fixture
def check_tpu_with(tmp_path, monkeypatch):
    def check(version):
        record = tmp_path / f"libtpu-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Name: libtpu\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)
        startup._check_tpu()

    monkeypatch.setattr(chips, "count", lambda: 8)
    monkeypatch.setattr(chips, "holders", dict)
    return check


def test_the_libtpu_of_kaggles_image_is_refused_with_the_remedy(check_tpu_with):
    with pytest.raises(BadInput, match=r"libtpu 0\.0\.17, and jax 0\.10\.\d+ needs 0\.0\.42: .* its tpu extra"):
        check_tpu_with("0.0.17")


@pytest.mark.parametrize("version", ["0.0.42", "0.0.42.1", "0.0.43.dev20260101+nightly"])
def test_jaxs_own_libtpu_and_later_ones_pass(check_tpu_with, version):
    assert check_tpu_with(version) is None
