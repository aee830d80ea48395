import json

import pytest

from tests.release import archive, surface


def test_a_release_is_pinned():
    assert archive.RELEASES


@pytest.mark.parametrize("table", surface.TABLES)
def test_what_was_released_is_still_there_and_unchanged(release, table):
    released = json.loads((release / "surface.json").read_text())[table]
    today = json.loads(json.dumps(surface.TABLES[table]()))
    if table == "recipe_keys":
        assert not released.keys() - today.keys()
        assert not [name for name in released if today[name] == surface.REQUIRED != released[name]]
    else:
        released, today = map(surface.without_defaults, (released, today))
        assert {name: today.get(name, "(removed)") for name in released} == released
