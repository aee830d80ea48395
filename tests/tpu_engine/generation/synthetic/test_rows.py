"""Which samples become rows, and how the folder of samples resumes."""

import random

import pytest

from tpu_engine.data.chat.call_formats import ToolCall
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.encoding.example_types import PAIR, SINGLE
from tpu_engine.generation.synthetic import rows, samples
from tpu_engine.storage.json_lines import read_lines


def draw_prompt(rng, number):
    note = {"prompt": f"q{number}", "answer": None, "columns": {}}
    question = {"prompt": f"q{number}", "tools": None, "note": note, "file": "f", "line": number, "is_held_out": False}
    replies = [Reply(rng.choice(["", "a", "a ", "b", "c", "d"]), is_cut=rng.random() < 0.2) for _ in range(5)]
    grades = [{"g": rng.choice([None, -1, 0, 1, 2]), "h": rng.choice([0, 1, 1, 3])} for _ in replies]
    return question, replies, grades[: rows.flaws_of(replies).count(None)]


def passes(grades):
    return all(grade is not None and grade > 0 for grade in grades.values())


@pytest.mark.parametrize("example_type", [SINGLE, PAIR], ids=lambda each: each.name)
def test_every_answer_is_kept_by_the_rules_or_counted(tmp_path, example_type):
    rng = random.Random(0)
    answered = [draw_prompt(rng, number) for number in range(300)]
    counts = rows.write_rows(str(tmp_path), answered, [], example_type)
    made = list(read_lines(str(tmp_path / "train.jsonl")))
    assert counts.rows == len(made) > 50 and counts.kept + counts.dropped.total() == 300 * 5
    assert counts.dropped["cut_off"] == sum(reply.is_cut for _, replies, _ in answered for reply in replies)
    for number, (_, replies, grades) in enumerate(answered):
        own = [row for row in made if row["origin"]["line"] == number]
        texts = [row[key].strip() for row in own for key in ("completion", "chosen", "rejected") if key in row]
        assert len(set(texts)) == len(texts) and "" not in texts
        assert set(texts) <= {reply.content.strip() for reply in replies if not reply.is_cut}
        passing = list(filter(passes, grades))
        if example_type is SINGLE:
            assert [row["origin"]["grades"][0] for row in own] == passing
        for row in own if example_type is PAIR else ():
            best, worst = row["origin"]["grades"]
            assert sum(best.values()) == max(sum(each.values()) for each in passing) and passes(best)
            assert None not in worst.values() and (not passes(worst) or sum(worst.values()) < sum(best.values()))


@pytest.mark.parametrize(("harm", "whole"), [("lose", 4), ("cut", 4), ("garble", 4), ("none", 7)])
def test_samples_resume_after_their_last_whole_part(tmp_path, monkeypatch, harm, whole):
    monkeypatch.setattr(samples, "PART_ANSWERS", 2)
    groups = [[Reply(f"{n} \u2028\ud83d", "why", [ToolCall("f", {"n": n})])] for n in range(7)]
    folder = str(tmp_path)
    samples.write_samples(folder, 0, 7, groups)
    third = tmp_path / samples.Part(4, 6).name
    if harm == "lose":
        third.unlink()
    elif harm != "none":
        third.write_bytes(third.read_bytes().partition(b"\n")[0] + (b"\n[{}]\n" if harm == "garble" else b"\n"))
    assert samples.resume_point(folder) == whole
    samples.write_samples(folder, whole, 7, groups[whole:])
    assert list(samples.read_samples(folder)) == groups
