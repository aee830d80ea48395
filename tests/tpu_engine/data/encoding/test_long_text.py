import functools
import random
import subprocess
import sys

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.tpu_engine.data.workshop import assistant, examples, user
from tpu_engine.data.encoding import long_text

PIECES = ["the", " tide", " ", "\n", "a", "7", "12", "é", "e\u0301", "潮", "😀", "-", "<end>", "'s", "\r\n"]
WORDS = Regex(r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+")


def some_text(seed, pieces):
    rng = random.Random(seed)
    return "".join(rng.choice(PIECES) * rng.choices([1, 3, 40, 900], [200, 20, 2, 1])[0] for _ in range(pieces))


@functools.cache
def backend(kind):
    """Like the tokenizers of Llama 3, of Llama 2 and of T5."""
    made = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE())
    settings = {"vocab_size": 120, "special_tokens": ["<end>"], "show_progress": False}
    if kind == "bytes":
        made.normalizer = normalizers.NFC()
        steps = [pre_tokenizers.Split(WORDS, "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
        made.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=kind == "unigram")
    if kind == "unigram":
        trainer = trainers.UnigramTrainer(unk_token="<end>", **settings)
    else:
        trainer = trainers.BpeTrainer(max_token_length=16, **settings)
    made.train_from_iterator([some_text(seed, 30)[:200] for seed in range(40)] + ["a" * 50] * 9, trainer)
    return made


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(long_text, "WINDOW_CHARS", 600)
    monkeypatch.setattr(long_text, "MARGIN_CHARS", 64)
    monkeypatch.setattr(long_text, "STARTS_TRIED", 32)


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("kind", ["bytes", "unsplit", "unigram"])
def test_windows_give_the_ids_and_places_of_the_whole_text(kind):
    runs = ["a" * 3001, "7" * 3001, "a\n" + " " * 3000 + "\nb", "潮" * 3001, "short", ""]
    for text in runs + [some_text(seed, 600) for seed in range(12)]:
        whole = backend(kind).encode(text)
        chars = [char for char in range(0, len(text), 97) if whole.char_to_token(char) is not None]
        found = long_text.encode_long(backend(kind), text, chars)
        assert found.ids.tolist() == whole.ids
        assert found.places == {char: whole.char_to_token(char) for char in chars}


@pytest.mark.usefixtures("small_windows")
@pytest.mark.parametrize("truncation", ["keep_start", "keep_end"])
def test_a_long_row_keeps_the_same_tokens_labels_and_length(shop, monkeypatch, truncation):
    talk = [user("hi"), assistant(some_text(0, 20)), user(some_text(1, 900)), assistant(some_text(2, 90))]
    rows = [{"text": some_text(3, 2000)}, {"messages": talk}]
    whole = shop.prepare(rows, truncation=truncation)
    monkeypatch.setattr("tpu_engine.data.encoding.text.WINDOW_CHARS", 600)
    windowed = shop.prepare(rows, truncation=truncation, top={"store": str(shop.folder / "other")})
    assert [len(example["ids"]) for example in examples(windowed.train)] == [2048, 2048]
    assert (windowed.train_digest, windowed.audit) == (whole.train_digest, whole.audit)


PEAK = """
import pathlib, re, sys
from tests.tpu_engine.data.workshop import Workshop
shop = Workshop(pathlib.Path(sys.argv[1]), sys.argv[2])
for repeats in (10, 320_000):
    text = "question answer " * repeats
    for row in ({"text": text}, {"prompt": "q", "completion": text}):
        shop.prepare([row])
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.full
def test_a_row_of_five_megabytes_takes_little_memory(shop):
    output = subprocess.check_output([sys.executable, "-c", PEAK, shop.folder, shop.model], text=True)
    short, long = (int(kib) / 1024 for kib in output.split())
    assert long - short < 150
