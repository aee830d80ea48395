"""Images in whole runs: made data, the judge and the report."""

import base64
import io
import json
from pathlib import Path

import pytest
from PIL import Image

from flows.finetune import finetune
from tests import images, tiny

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("quick_flows")]

KEEP = "def seen(completions, images): return [len(own) for own in images]"


def sizes_sent(content):
    urls = [part["image_url"]["url"] for part in content if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))).size for url in urls]


def test_an_endpoint_and_the_model_answer_about_images_and_the_judge_is_shown_them(tmp_path, endpoint):
    def reply(content):
        if isinstance(content, str) or "answer_A" in content[-1].get("text", ""):
            return "[[TIE]]"
        return f"{sizes_sent(content)[0][0]} wide"

    endpoint.reply = reply
    teacher = {"url": endpoint.url, "model": "m", "keep": ["keep.py:seen"]}
    own = {"max_new_tokens": 6, "samples": 3}
    recipe = images.write_project(
        tmp_path,
        "gemma3",
        data={
            "train": [{"source": "train.jsonl", "generate": each} for each in (teacher, own)],
            "eval": ["eval.jsonl"],
        },
        train={"steps": 2, "learning_rate": 0.05},
        evaluate={"judge": {"url": endpoint.url, "model": "m"}, "max_new_tokens": 4},
    )
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [2, *range(130, 200)]}))
    (tmp_path / "keep.py").write_text(KEEP)
    tiny.write_rows(
        tmp_path / "train.jsonl", [{"prompt": "How wide is <image>?", "image": name} for name in images.SIZES]
    )
    tiny.write_rows(
        tmp_path / "eval.jsonl", [{"prompt": f"{i}?", "completion": "No", "image": "wide.png"} for i in range(3)]
    )

    result = finetune(str(recipe))

    by_teacher, by_itself = (each["generated"] for each in result["data"]["train"]["sources"])
    rows = [json.loads(line) for line in Path(by_teacher["file"]).read_text().splitlines()]
    assert [row["completion"][0]["content"] for row in rows] == ["40 wide", "17 wide", "8 wide"]
    assert rows[0]["prompt"] == [{"role": "user", "content": "How wide is <image>?"}]
    assert by_itself["kept"] and result["data"]["train"]["images"]["tokens"] == 16 * (3 + by_itself["kept"])
    judged = [content for content in endpoint.texts() if "answer_A" in str(content) and "<image>" in str(content)]
    assert judged and all(sizes_sent(content) == [(16, 16)] for content in judged)
    assert Path(result["report"]).read_text().count('src="data:image/jpeg') == 3
