"""A small tokenizer, and a short way from rows to what would be trained on."""

import functools
import itertools
import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.data.preparation import pin_data, prepare
from tpu_engine.data.rows import Rows
from tpu_engine.methods.registry import method_of
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data
from tpu_engine.storage.model_files import pin_model

SHARED = Path(__file__).parents[4] / "shared" / "data"
PLAIN = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
WITH_TOOLS = PLAIN.replace("{{ bos_token }}", "{{ bos_token }}{{ tools | tojson if tools }}").replace(
    "<end>", "{% for c in m.tool_calls or [] %}CALL {{ c.function | tojson }}{% endfor %}<end>"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def numbered(count, first=0):
    return [{"prompt": f"question {i}", "completion": f"answer {i}" + " so" * (i % 9)} for i in range(first, count)]


def make_tokenizer(template=PLAIN, specials=("<turn>", "<end>"), spaces_as_marks=False):
    """It adds BOS by itself, and pads with EOS. `spaces_as_marks` makes it like SentencePiece."""
    backend = Tokenizer(models.BPE())
    if spaces_as_marks:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder, alphabet = decoders.Metaspace(prepend_scheme="first"), list(map(chr, range(9, 127)))
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<s>", "</s>", *specials], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["user", "assistant", "question answer so the sky is blue"], trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def make_model(folder, vocab_size=512, **options):
    make_tokenizer(**options).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"vocab_size": vocab_size, "max_position_embeddings": 4096}))
    return str(folder)


def runs(tokenizer, example):
    """The text of each stretch of supervised tokens."""
    pairs = zip(example["ids"].tolist(), example["supervised"].tolist(), strict=True)
    return [tokenizer.decode([i for i, _ in run]) for on, run in itertools.groupby(pairs, lambda p: p[1]) if on]


def examples(uri):
    rows = Rows(uri)
    batch = rows.take(range(len(rows)), rows.width)
    return [
        {name: column[row][segments == segment] for name, column in batch.items()}
        for row, segments in enumerate(batch["segments"])
        for segment in range(1, segments.max() + 1)
    ]


class Workshop:
    def __init__(self, folder, model):
        self.folder, self.model = folder, model

    @functools.cached_property
    def tokenizer(self):
        return load_tokenizer(pin_model(self.model).side_folder(), Data())

    def write(self, content, name="rows.jsonl"):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def recipe(self, train, source=None, top=None, **data):
        """`train` is rows or a path; `source` and `top` add keys to the source and to the recipe."""
        train = train if isinstance(train, str) or not train or "source" in train[0] else self.write(train)
        sources = [{"source": train, **(source or {})}] if isinstance(train, str) else train
        values = {"store": str(self.folder / "store"), "model": {"source": self.model}, **(top or {})}
        return Recipe.model_validate(values | {"data": {"train": sources, "eval": [], "packing": False, **data}})

    def prepare(self, *args, **options):
        recipe = self.recipe(*args, **options)
        example_type = method_of(recipe).example_type
        return prepare(pin_data(recipe, example_type), pin_model(self.model), example_type)

    def labels(self, *args, **options):
        return [runs(self.tokenizer, example) for example in examples(self.prepare(*args, **options).train)]

    def texts(self, *args, **options):
        return [self.tokenizer.decode(example["ids"]) for example in examples(self.prepare(*args, **options).train)]
