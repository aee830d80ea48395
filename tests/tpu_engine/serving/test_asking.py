"""Evaluation, `generate` and `serve` read one model's answer alike. Most models here have one answer to everything."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fastapi.testclient import TestClient
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer

from flows.cli.generate import generate
from tests import tiny
from tests.engine import Engine
from tests.test_combinations import OPEN_THOUGHT, spy_on_sampler
from tests.tpu_engine.data.workshop import assistant, user
from tpu_engine import inference
from tpu_engine.data.chat.tokenizer import recipe_template
from tpu_engine.generation.batcher import Batcher
from tpu_engine.generation.synthetic import on_devices
from tpu_engine.recipe.data import Data
from tpu_engine.serving.api import make_api
from tpu_engine.worker import handlers

THOUGHT = "{% if m.reasoning_content %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>{% endif %}"
CHANNELS = tiny.TEMPLATE.replace("{{ m.content }}", THOUGHT + "{{ m.content }}")
THINKER = ["<|channel>", "thought\nSee the table.\n", "<channel|>", "Twelve."]
TAGGED = ["<think>", "Add them.", "</think>", "<answer>", "2 ", "</answer>"]
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object", "properties": {}}}}]
TAGGED_CALLS = "{{ tools | tojson if tools }}" + tiny.TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for call in m.tool_calls or [] %}<tool_call><function={{ call.function.name }}>"
    "{% for key, value in call.function.arguments | items %}<parameter={{ key }}>{{ value }}</parameter>{% endfor %}"
    "</function></tool_call>{% endfor %}",
)
ONLY_LAST_TURN_STOPS = tiny.TEMPLATE.replace(
    "<|im_end|>", "{{ '<|im_end|>' if loop.last and m.role == 'assistant' else '<|endoftext|>' }}"
)


def write_speaker(folder, says, template=tiny.TEMPLATE, specials=()):
    """Each piece is a token whose embedding makes the head choose the next piece, and all others choose the first."""
    tiny.write_model(folder, vocab_size=272, tie_word_embeddings=False)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(piece, special=piece in specials, normalized=False) for piece in says])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    weights = {name: np.full_like(x, x.ndim == 1) for name, x in load_file(folder / "model.safetensors").items()}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1
    for place, piece in enumerate([*says, "<|im_end|>"]):
        head[tokenizer.token_to_id(piece), place] = 9
        embedding[tokenizer.token_to_id(piece)] = np.arange(32) == place + 1
    save_file(weights, folder / "model.safetensors")
    return str(folder)


def base_scores(recipe, overrides=None):
    job = Engine(recipe, overrides).job("evaluate").model_copy(update={"run_dir": ""})
    return handlers.run(job, inference.jax.devices()[:1])["base"]


def answers(folder, model, name, **options):
    generate(model, input=str(folder / name), output=str(folder / f"{name}.out"), max_new_tokens=8, **options)
    return [json.loads(line, parse_constant=pytest.fail) for line in (folder / f"{name}.out").read_text().splitlines()]


def chat(model, **body):
    """The whole message, and the deltas of the same request streamed."""
    body |= {"messages": [{"role": "user", "content": "When?"}], "temperature": 0, "max_tokens": 8}
    loaded = inference.load(model)
    with TestClient(make_api(loaded, Batcher(loaded.decoding, loaded.context, 1, 1), "model")) as client:
        (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
        events = client.post("/v1/chat/completions", json=body | {"stream": True}).text.split("data: ")[1:-1]
    return choice["message"], [json.loads(event)["choices"][0]["delta"] for event in events]


@pytest.mark.full
def test_reasoning_stands_apart_from_the_answer_everywhere(tmp_path):
    recipe = tiny.write_project(tmp_path, evaluate={"metrics": ["exact_match"], "max_new_tokens": 8})
    model = write_speaker(tmp_path / "model", THINKER, CHANNELS, specials=("<|channel>", "<channel|>"))
    turns = [{"role": "user", "content": "When?"}, {"role": "assistant", "content": "Twelve.", "reasoning": "Hm."}]
    tiny.write_rows(tmp_path / "eval.jsonl", [{"messages": turns}])
    assert base_scores(recipe)["exact_match"] == 1

    (row,) = answers(tmp_path, model, "eval.jsonl")
    assert (row["generated"], row["reasoning"], row["finish_reason"]) == ("Twelve.", "See the table.", "stop")
    message, deltas = chat(model)
    assert (message["content"], message["reasoning_content"]) == ("Twelve.", "See the table.")
    assert [delta.get("reasoning_content") or delta["content"] for delta in deltas[1:-1]] == [
        "See the table.",
        "Twelve.",
    ]


@pytest.mark.parametrize(
    ("says", "template", "overrides"),
    [(TAGGED, tiny.TEMPLATE, {"model.add_tokens": ["<answer>", "</answer>"]}), (TAGGED[1:], OPEN_THOUGHT, {})],
    ids=["added tokens", "opened by the prompt"],
)
def test_format_graders_see_the_whole_turn(tmp_path, says, template, overrides):
    recipe = tiny.write_alignment(tmp_path, "grpo", grpo={"rewards": ["xml_format", "xml_tags"], "top_k": 1})
    write_speaker(tmp_path / "model", says, template)
    scores = base_scores(recipe, overrides)
    assert (scores["reward_xml_format"], scores["reward_xml_tags"]) == (1, 4)


def test_an_added_token_is_one_token_in_a_message_and_the_templates_marks_are_not(tmp_path):
    recipe = tiny.write_project(tmp_path, model={"add_tokens": ["<mark>", "<|im_end|>"]}, data={"packing": False})
    tiny.write_rows(tmp_path / "train.jsonl", [{"prompt": "q", "completion": "<mark>a<|im_end|>"}])
    ((example,),) = Engine(recipe).examples()
    assert sum(example["supervised"]) == 1 + len("a<|im_end|>") + 1


def test_text_streams_while_tools_are_offered_and_calls_come_whole(tmp_path):
    says = ["Let me look.", "<tool_call>", '{"name": "tide", "arguments": {"port": "a </think> b"}}', "</tool_call>"]
    model = write_speaker(tmp_path / "model", says, recipe_template(Data(chat_template="chatml")))
    function = {"name": "tide", "arguments": '{"port": "a </think> b"}'}
    message, deltas = chat(model, tools=TOOLS)
    assert (message["content"], message["tool_calls"][0]["function"]) == ("Let me look.", function)
    assert (deltas[1], deltas[2]["tool_calls"][0]["function"]) == ({"content": "Let me look."}, function)

    tiny.write_rows(tmp_path / "in.jsonl", [{"prompt": "When?", "tools": TOOLS}])
    (row,) = answers(tmp_path, model, "in.jsonl")
    assert (row["generated"], row["finish_reason"]) == ("Let me look.", "tool_calls")
    assert row["tool_calls"] == [{"id": "call00001", "type": "function", "function": function}]


def test_generate_reads_rows_as_training_does_and_writes_json(tmp_path, monkeypatch):
    model = write_speaker(tmp_path / "model", ["Yes."])
    seen = spy_on_sampler(monkeypatch, on_devices)
    rows = [{"system": "S", "prompt": "q", "label": False, "reasoning": "r"}, {"text": "Human: q\n\nAssistant: a"}]
    tiny.write_rows(tmp_path / "in.jsonl", rows)
    first, _ = answers(tmp_path, model, "in.jsonl")
    assert (first["label"], first["input_reasoning"], "reasoning" in first) == (False, "r", False)
    asked = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    decode = Tokenizer.from_file(f"{model}/tokenizer.json").decode
    assert [decode(prompt, False) for prompt, _ in seen] == [f"<|im_start|>system\nS<|im_end|>\n{asked}", asked]

    pq.write_table(pa.table({"prompt": ["q"], "score": [float("inf")], "blob": [b"ab"]}), tmp_path / "in.parquet")
    (row,) = answers(tmp_path, model, "in.parquet")
    assert (row["score"], row["blob"]) == (None, "YWI=")


def test_an_argument_in_tags_is_served_whole_and_typed_by_its_schema(tmp_path):
    arguments = (
        "<parameter=note>x </function> y</parameter><parameter=pier>12</parameter><parameter=days>12</parameter>"
    )
    says = ["<tool_call><function=tide>", f"{arguments}\n", "</function></tool_call>\n"]
    model = write_speaker(tmp_path / "model", says, TAGGED_CALLS)
    properties = {"note": {"type": "string"}, "pier": {"$ref": "#/$defs/Pier"}, "days": {"type": "integer"}}
    parameters = {"type": "object", "properties": properties, "$defs": {"Pier": {"enum": ["12", "12a"]}}}
    message, deltas = chat(model, tools=[{"type": "function", "function": {"name": "tide", "parameters": parameters}}])
    for (call,) in (message["tool_calls"], deltas[1]["tool_calls"]):
        assert json.loads(call["function"]["arguments"]) == {"note": "x </function> y", "pier": "12", "days": 12}


@pytest.mark.full
def test_a_model_stops_after_an_answer_that_it_learnt_from_an_earlier_turn(tmp_path):
    train = {"steps": 40, "save_every": 40, "learning_rate": 0.02}
    recipe = tiny.write_project(tmp_path, data={"chat_template": ONLY_LAST_TURN_STOPS, "eval": []}, train=train)
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": 2}))
    rows = [{"messages": [user(f"sun {i}"), assistant("up"), user("moon"), assistant("low")]} for i in range(4)]
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    engine = Engine(recipe)
    engine.run("train", "export")
    tiny.write_rows(tmp_path / "in.jsonl", [{"prompt": "sun 1"}])
    (row,) = answers(tmp_path, engine.dir, "in.jsonl")
    assert (row["generated"], row["finish_reason"]) == ("up", "stop")


def test_an_export_that_was_trained_without_chat_continues_a_string_as_it_is(tmp_path):
    engine = Engine(tiny.write_project(tmp_path, data={"chat": False}, train={"steps": 1}))
    engine.run("train", "export")
    model = inference.load(f"{engine.dir}/model")
    assert model.tokenizer.decode(model.encode("red")) == "red"
    as_turn = "<|im_start|>user\nred<|im_end|>\n<|im_start|>assistant\n"
    assert model.tokenizer.decode(model.encode("red", chat=True)) == as_turn
    assert model.tokenizer.decode(model.encode([user("red")])) == as_turn
