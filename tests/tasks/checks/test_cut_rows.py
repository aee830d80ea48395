import pytest

from flows.stages import prepare_flow
from tests import tiny
from tpu_engine.errors import BadInput


@pytest.mark.full
@pytest.mark.usefixtures("quick_flows")
def test_the_default_length_does_not_cut_away_much_of_the_data(tmp_path):
    recipe = str(tiny.write_project(tmp_path, data={"max_length": 2048}))
    long_rows = [{"prompt": str(number), "completion": "a" * 3000} for number in range(4)]
    tiny.write_rows(tmp_path / "train.jsonl", long_rows)
    with pytest.raises(BadInput, match=r"data\.max_length: 2,048 tokens would cut 4 of the 4 .* keep_start"):
        prepare_flow(recipe)
    assert prepare_flow(recipe, {"data.truncation": "keep_start"})["data"]["train"]["truncated"] == 4

    tiny.write_rows(tmp_path / "train.jsonl", long_rows + tiny.chat_rows(50))
    assert prepare_flow(recipe)["data"]["train"]["truncated"] == 4
