import json
from dataclasses import replace
from types import SimpleNamespace

import datasets
import pytest

from tests import tiny
from tests.command import podtune
from tpu_engine.errors import BadInput
from tpu_engine.inference import load
from tpu_engine.serving.answer_file import AnswerSettings, answer_file
from tpu_engine.serving.local_answerer import LocalAnswerer
from tpu_engine.storage import store

ROWS = [{"id": number, "prompt": "é" * number + "?", "answer": "unseen"} for number in range(5)]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    model = str(tiny.write_model(tmp_path_factory.mktemp("model")))
    return AnswerSettings(
        model, None, "auto", None, True, max_new_tokens=8, temperature=1.5, top_k=None, top_p=1, seed=3
    )


def answer(rows, folder, settings, batch_size=2):
    source = tiny.write_rows(folder / "in.jsonl", rows)
    return answer_here(str(source), folder / "out.jsonl", settings, batch_size)


def answer_here(source, output, settings, batch_size=2):
    return answer_file(source, str(output), settings, LocalAnswerer(settings, str(output), batch_size))


def test_rows_are_answered_in_order_and_a_cut_file_resumes_to_the_same(settings, tmp_path):
    model, output = load(settings.model), tmp_path / "out.jsonl"
    options = {"max_new_tokens": 8, "temperature": 1.5, "seed": 3}
    expected = model.generate([row["prompt"] for row in ROWS], batch_size=2, **options)
    assert expected[0] == model.generate("?", **options) and len(set(expected)) == 5
    assert answer(ROWS, tmp_path, settings) == (5, 0)
    whole = output.read_bytes()
    found = list(map(json.loads, whole.split(b"\n")[:-1]))
    assert {row.pop("finish_reason") for row in found} == {"stop", "length"}
    assert found == [row | {"generated": text} for row, text in zip(ROWS, expected, strict=True)]
    output.write_bytes(whole[: whole.index(b'{"id": 3') + 22])
    assert answer(ROWS, tmp_path, settings) == (5, 3) and output.read_bytes() == whole

    with pytest.raises(BadInput, match="was begun with seed 3"):
        answer(ROWS, tmp_path, replace(settings, seed=4))
    with pytest.raises(BadInput, match=r"line 1 of .* does not answer that row"):
        answer(ROWS[1:], tmp_path, settings)
    assert output.read_bytes() == whole


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "x" * 600}, "line 6: .* pass the context of 512"),
        ({"prompt": "x", "generated": "y"}, "line 6 has a column `generated`"),
        ({"ask": "x"}, "line 6: .*--prompt-column"),
    ],
)
def test_a_bad_row_is_found_before_any_is_answered(settings, tmp_path, row, cause):
    with pytest.raises(BadInput, match=cause):
        answer([*ROWS, row], tmp_path, settings)
    assert not (tmp_path / "out.jsonl").exists()


def test_samples_are_rows_that_resume_within_a_prompt(settings, tmp_path):
    settings, output = replace(settings, samples=3), tmp_path / "out.jsonl"
    rows = [row | {"sample": "mine"} for row in ROWS]
    assert answer(rows, tmp_path, settings) == (15, 0)
    lines = output.read_bytes().splitlines(keepends=True)
    found = list(map(json.loads, lines))
    assert [(row["id"], row["sample"], row["input_sample"]) for row in found[2:4]] == [(0, 2, "mine"), (1, 0, "mine")]
    assert len({row["generated"] for row in found}) > 12
    output.write_bytes(b"".join(lines[:7]))
    assert answer(rows, tmp_path, settings) == (15, 7) and output.read_bytes() == b"".join(lines)
    with pytest.raises(BadInput, match="all samples are the same"):
        answer(rows, tmp_path, replace(settings, temperature=0))


def test_a_buckets_output_is_the_same_grows_with_its_input_and_replaces_nothing(settings, tmp_path, gcs):
    answer(ROWS, tmp_path, settings)
    for count, counts in ((2, (2, 0)), (5, (5, 2)), (5, (5, 5))):
        store.write_bytes(f"{gcs}/in.jsonl", tiny.write_rows(tmp_path / "part.jsonl", ROWS[:count]).read_bytes())
        assert answer_here(f"{gcs}/in.jsonl", f"{gcs}/out.jsonl", settings) == counts
    assert store.read_bytes(f"{gcs}/out.jsonl") == (tmp_path / "out.jsonl").read_bytes()
    assert sorted(store.files(gcs)) == [".out.jsonl.settings", "in.jsonl", "out.jsonl"]
    store.write_bytes(f"{gcs}/mine.jsonl", b"mine")
    with pytest.raises(BadInput, match="did not write it"):
        answer_here(f"{gcs}/in.jsonl", f"{gcs}/mine.jsonl", settings)


def test_a_file_of_someone_elses_is_left_alone(settings, tmp_path):
    (tmp_path / "out.jsonl").write_text("mine")
    with pytest.raises(BadInput, match="did not write it"):
        answer(ROWS, tmp_path, settings)


def test_another_model_under_the_same_name_does_not_go_on(settings, tmp_path):
    settings = replace(settings, model=str(tiny.write_model(tmp_path / "model")))
    answer(ROWS[:2], tmp_path, settings)
    begun = (tmp_path / "out.jsonl").read_bytes()
    tiny.write_model(tmp_path / "model", seed=1)
    for rows in (ROWS, ROWS[:2]):
        with pytest.raises(BadInput, match="was begun with another model"):
            answer(rows, tmp_path, settings)
    assert (tmp_path / "out.jsonl").read_bytes() == begun


def test_what_a_user_wrote_over_an_output_is_kept(settings, tmp_path):
    answer(ROWS[:2], tmp_path, settings)
    output = tmp_path / "out.jsonl"
    first_line = output.read_bytes().partition(b"\n")[0]
    for mine in (b"mine", json.dumps(ROWS[0]).encode(), first_line + b"\nmine"):
        output.write_bytes(mine)
        with pytest.raises(BadInput, match="does not answer that row"):
            answer(ROWS[:2], tmp_path, settings)
        assert output.read_bytes() == mine
    corrected = json.dumps(ROWS[0] | {"generated": "corrected"}).encode()
    output.write_bytes(corrected)
    assert answer(ROWS[:2], tmp_path, settings) == (2, 1) and output.read_bytes().startswith(corrected + b"\n{")


def test_the_input_may_be_a_folder_that_holds_the_output(settings, tmp_path):
    tiny.write_rows(tmp_path / "a.jsonl", ROWS[:1])
    tiny.write_rows(tmp_path / "b.jsonl", ROWS[1:2])
    tiny.write_rows(tmp_path / "test.jsonl", ROWS[2:])

    def answer_folder(name, settings):
        return answer_here(str(tmp_path), tmp_path / name, settings)

    assert [answer_folder("out.jsonl", settings) for _ in range(2)] == [(2, 0), (2, 2)]
    assert answer_folder("other.jsonl", replace(settings, split="test[1:]")) == (2, 0)
    assert [json.loads(line)["id"] for line in (tmp_path / "other.jsonl").read_bytes().splitlines()] == [3, 4]


def test_the_input_may_be_a_hub_data_set(settings, tmp_path, monkeypatch):
    def load_dataset(name, config, split, revision):
        assert (name, revision) == ("owner/set", "a" * 40)
        return {"test": datasets.Dataset.from_list(ROWS[:2])}

    monkeypatch.setattr("huggingface_hub.dataset_info", lambda name, revision: SimpleNamespace(sha="a" * 40))
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert answer_here("owner/set", tmp_path / "out.jsonl", settings) == (2, 0)


@pytest.mark.full
def test_the_command_answers_conversations_as_transformers_does(reference, settings, tmp_path):
    said = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    rows = [{"messages": said}, {"messages": [*said[1:], {"role": "assistant", "content": "unseen"}]}]
    files = ["--input", tiny.write_rows(tmp_path / "in.jsonl", rows), "--output", tmp_path / "out.jsonl"]
    assert podtune("generate", settings.model, *files, "--max-new-tokens", 6)["rows"] == 2
    found = [json.loads(line)["generated"] for line in (tmp_path / "out.jsonl").read_text().split("\n")[:-1]]
    assert found == [
        reference("causal.greedy_chat", folder=settings.model, messages=turns, most=6) for turns in (said, said[1:])
    ]
