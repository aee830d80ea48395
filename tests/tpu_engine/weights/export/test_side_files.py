"""An export is prompted, and stops, as it was trained."""

import json
from pathlib import Path

import pytest

from tests import tiny
from tests.engine import Engine
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.inference import load
from tpu_engine.recipe.data import Data
from tpu_engine.weights.export.side_files import with_options

THINKING = tiny.TEMPLATE.replace("assistant\n{% endif %}", "assistant\n{% if think is false %}<>{% endif %}{% endif %}")
THINKING = THINKING.replace("{{ m.content }}", "{% if m.role == 'assistant' %}<>{% endif %}{{ m.content }}")
PROMPT = "<|im_start|>user\nsay 3<|im_end|>\n<|im_start|>assistant\n<>"


def patch(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """From a base model whose own template ends turns with a token that is not its EOS, and takes an option."""
    folder = tmp_path_factory.mktemp("base")
    data = {"eval": [], "chat_options": {"think": False}}
    recipe = tiny.write_project(folder, data=data, train={"steps": 60, "save_every": 60})
    tiny.write_rows(folder / "train.jsonl", [{"prompt": f"say {i}", "completion": "ok"} for i in range(16)])
    tiny.write_model(folder / "model", eos_token_id=0, pad_token_id=0)
    (folder / "model/generation_config.json").unlink()
    patch(folder / "model/tokenizer_config.json", eos_token="<|endoftext|>", chat_template=THINKING)
    engine = Engine(recipe)
    engine.run("train", "export")
    return f"{engine.dir}/model"


@pytest.mark.full
def test_the_options_and_the_end_of_turn_ship_with_the_model(exported):
    settings = json.loads(Path(exported, "generation_config.json").read_text())
    assert settings == {"bos_token_id": 1, "pad_token_id": 0, "eos_token_id": [0, 2]}
    model = load(exported)
    assert model.tokenizer.decode(model.encode("say 3")) == PROMPT
    assert model.generate("say 3", max_new_tokens=8) == "ok"


@pytest.mark.full
def test_transformers_prompts_and_stops_as_training_did(exported, reference):
    assert reference("causal.chat_as_shipped", folder=exported, prompt="say 3", most=8) == (PROMPT, "ok<|im_end|>")


@pytest.mark.parametrize("value", [True, False, 0, -3, "", "a 'b\" %} {{ c }} \\n\n é \U0001f30a"])
@pytest.mark.parametrize("name", ["option", "eos_token"])
def test_an_option_renders_as_it_does_when_it_is_passed(tmp_path, name, value):
    tiny.write_tokenizer(tmp_path)
    tokenizer = load_tokenizer(tmp_path, Data())
    template = "\n  {% macro show() %}{{ NAME | tojson }}{% endmacro %}[{{ show() }}]".replace("NAME", name)

    def render(template, **options):
        return tokenizer.apply_chat_template([{"role": "user"}], chat_template=template, tokenize=False, **options)

    shipped = with_options(template, Data(chat_options={name: value}), tokenizer)
    assert render(shipped) == render(template, **{name: value})
    if name == "option":
        assert render(shipped, option="other") == render(template, option="other")
