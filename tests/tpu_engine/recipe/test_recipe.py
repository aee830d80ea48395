import contextlib
import subprocess
import sys
import time

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from docs import make_recipe_page
from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe, load_recipe
from tpu_engine.recipe.reader import bundled
from tpu_engine.recipe.strict_yaml import parse_yaml

BASE = "model: {source: owner/model}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None):
        (tmp_path / "r.yaml").write_bytes(text if isinstance(text, bytes) else (BASE + text).encode())
        return load_recipe(tmp_path / "r.yaml", overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(load, encoding, newline):
    text = BASE + "name: café’s\nevaluate:\n  prompts:\n    - |\n      a\n      b\n"
    recipe = load(text.replace("\n", newline).encode(encoding))
    assert (recipe.name, recipe.evaluate.prompts) == ("café’s", ["a\nb\n"])


@pytest.mark.parametrize("name", ["007", "no", "on", "1.10", "1e3", "2024-01-02", "0x1F", "1_000", "12:30", "7", "1.5"])
def test_a_name_stays_as_written(load, name):
    assert load(f"name: {name}").name == name


def test_numbers_and_flags_are_read_where_they_are_expected(load):
    recipe = load(
        "train: {learning_rate: 2e-5, steps: 010, max_grad_norm: null, weight_decay: 0.10, time_limit: 1h30m}\n"
        "data: {packing: no, max_dropped: 5%, chat_options: {think: off, n: 1, day: 1 May}}"
    )
    train, data = recipe.train, recipe.data
    assert (train.learning_rate, train.steps, train.max_grad_norm, train.weight_decay) == (2e-5, 10, None, 0.1)
    assert (train.time_limit, data.packing, data.max_dropped) == (5400, False, 0.05)
    assert repr(data.chat_options) == "{'think': False, 'n': 1, 'day': '1 May'}"


def test_paths_are_relative_to_the_recipe_and_a_saved_recipe_loads_equal(load, tmp_path):
    (tmp_path / "a.jsonl").touch()
    recipe = load("name: '007'\nstore: out\ndata: {train: a.jsonl, eval: [owner/set], chat_template: t.jinja}")
    assert (recipe.store, recipe.data.chat_template) == (str(tmp_path / "out"), str(tmp_path / "t.jinja"))
    assert [s.source for s in recipe.data.train + recipe.data.eval] == [str(tmp_path / "a.jsonl"), "owner/set"]
    assert load(yaml.safe_dump(recipe.model_dump(mode="json")).encode()) == recipe
    assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe


def test_an_override_changes_one_use_of_an_alias(load):
    text = "data:\n  train: [&s {source: a/b, config: c}]\n  eval: [*s, {<<: *s, config: d}]"
    data = load(text, {"data.eval.0.split": "test", "model.lora.rank": 4}).data
    assert [(s.config, s.split) for s in data.train + data.eval] == [("c", None), ("c", "test"), ("d", None)]


@pytest.mark.parametrize("columns", ["{prompt: q}", "{q: prompt}", "{instruction: q}"])
def test_columns_map_either_way_round(load, columns):
    assert load(f"data: {{train: {{source: a/b, columns: {columns}}}}}").data.train[0].columns == {"prompt": "q"}


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(20))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(99))
REFUSED = {
    "did you mean 'learning_rate'": "train: {lerning_rate: 1}",
    "line 4.*'steps' is given twice": "train:\n  steps: 1\n  steps: 2",
    "line 3.*indent with spaces": "train:\n\tsteps: 1",
    "line 2.*quote text": "name: {a} by {b}",
    "line 3.*end of stream": "name: 'open\n",
    "train.steps.*'many'": "train: {steps: many}",
    "python/object": "name: !!python/object/apply:os.getcwd []",
    "not valid YAML": "seed: !!int x",
    "limit of 256 KiB": "#" * 2**19,
    "limit of 32 levels": "a: " + "[" * 50_000,
    "limit of 20,000 values": LAUGHS,
    "aliases nest past": CHAIN,
    "refers to what holds it": "a: &a [*a]",
    "'promt' is no part of a row": "data: {train: {source: a/b, columns: {promt: q}}}",
    "no such encoding": "data: {train: {source: a/b, encoding: klingon}}",
    "has no weight": "data: {eval: {source: a/b, weight: 2}}",
    "holdout applies only": "data: {eval: [], holdout: {share: 0.2}}",
    "a recipe is a mapping": b"- a list",
    "save it as UTF-8": "name: Привет".encode("cp1251"),
    "r.yaml: line 2 is not utf-8 text": "seed: 1\r\nname: łąka".encode("cp1250"),
    "line 1 is not utf-8 text: it has zero bytes": "seed: 1".encode("utf-16-le"),
    "is not valid YAML": r'name: "\UFFFFFFFF"',
    "name: .* is not a character": r'name: "\ud800"',
    "seed: the number is too large": "seed: !!int 0x" + "f" * 5000,
    "store.*null character": r'store: "a\0b"',
    "store.*names no bucket": "store: gs://",
    "compute.tpu.type": "compute: {tpu: {type: v4-" + "9" * 5000 + "}}",
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_are_quick_and_name_the_cause(load, message):
    started = time.process_time()
    with pytest.raises(BadInput, match=message):
        load(REFUSED[message])
    assert time.process_time() - started < 2


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("data.train.²", "a/b", "cannot set"),
        ("a." * 2000 + "a", 1, "limit of 32 levels"),
        ("store", "a\0b", "null character"),
        ("name", "\udc80", "is not a character"),
    ],
    ids=["digit", "deep", "null", "surrogate"],
)
def test_an_override_that_cannot_be_stored_is_refused(load, key, value, message):
    with pytest.raises(BadInput, match=message):
        load("data: {train: [a/b]}", {key: value})


@pytest.mark.parametrize("name", ["a\0b", "a" * 5000, "\ud800"], ids=["null", "long", "surrogate"])
def test_a_name_that_no_file_can_have_is_refused(name):
    with pytest.raises(BadInput, match=r"no recipe file|too long"):
        load_recipe(name)


def test_an_emoji_in_json_escapes_is_one_character(load):
    assert load(r'name: "\ud83d\ude00"').name == "😀"


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.text("ab01.-e:_ \n\t[]{},&*!<'\"#|?\x85\ufeff", max_size=25))
def test_any_text_is_parsed_or_refused_and_a_number_keeps_its_spelling(text):
    with contextlib.suppress(BadInput):
        if type(value := parse_yaml(text, "r")) in (int, float) and "!" not in text:
            assert str(value) in text


def test_bundled_recipes_load_without_jax():
    code = "import sys, tpu_engine.recipe as r; [r.load_recipe(n) for n in sys.argv[1:]]; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, *bundled()], text=True) == "False\n"


def test_every_section_and_key_has_a_description():
    for section, key in make_recipe_page.sections().items():
        assert section.__doc__, key
        assert not [name for name, field in section.model_fields.items() if not field.description], key


def test_the_reference_page_is_up_to_date():
    assert make_recipe_page.PAGE.read_text(encoding="utf-8") == make_recipe_page.page(), "run `make docs`"
