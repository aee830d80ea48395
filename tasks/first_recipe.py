"""`podtune init` chooses the settings of a first recipe from its model and its data."""

import itertools
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tasks.checks import preflight
from tasks.checks.pinning import Pinned, pin_recipe
from tasks.checks.trained_weights import unlearnable_stop
from tpu_engine.data.audit.records import Audit
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.data.columns import as_bool, fold_name, named_columns
from tpu_engine.data.conversations.fields import fold_key
from tpu_engine.data.conversations.training_keys import VERDICTS
from tpu_engine.data.encoding.example_types import PROMPT, SINGLE, ExampleType
from tpu_engine.data.encoding.text import TextEncoder
from tpu_engine.data.layouts.sample import Sample
from tpu_engine.data.layouts.to_sample import RowParser
from tpu_engine.data.preparation import Prepared, pin_data
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import Rows
from tpu_engine.data.sources.locate import SourceReader, locate
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of, suggested_methods
from tpu_engine.models.families import Config, architecture
from tpu_engine.models.spec.config import read_config
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import ROLE_OF, DataSource
from tpu_engine.recipe.reader import Written, make_recipe, with_value

ROWS_SEEN = 200
LONGEST = 8192
TABLES = ["embed_tokens", "lm_head"]
LABEL_NAMES = {*VERDICTS, "labels"}
CHATML_TOKENS = ["<|im_start|>", "<|im_end|>"]


@dataclass
class Draft:
    """A draft is a recipe to be written, with the reason for each choice. The user's own settings are never changed."""

    values: Written
    given: Mapping[str, Any]
    folder: str  # Its relative paths start here.
    reasons: dict[str, str] = field(default_factory=dict)  # They are listed by dotted key.

    def choose(self, key: str, value: Any, reason: str) -> None:
        is_given = any(f"{key}.".startswith(f"{other}.") for other in self.given)
        if not is_given:
            self.values = with_value(self.values, key, value)
            self.reasons[key] = reason

    def written(self) -> Written:
        values = self.values
        for key, value in self.given.items():
            values = with_value(values, key, value)
        return values

    def recipe(self, changes: Mapping[str, Any] | None = None) -> Recipe:
        return make_recipe(self.written(), changes or {}, "the recipe", self.folder)


def choose_settings(draft: Draft) -> Audit:
    """Fill in a draft that has a model and a source, and return the audit of its data."""
    rows = _first_rows(draft.recipe().data.train[0])
    _choose_languages(draft, rows)
    _choose_use_of_label(draft, rows)
    _choose_method(draft, rows)
    model = pin_recipe(draft.recipe()).model
    config = read_config(model.uri("config.json"))
    draft.choose("model.lora", {}, "Small adapters train. Leave this out to train every weight.")
    if not architecture(config).encoder:
        _choose_template(draft, rows, load_tokenizer(model.side_folder(), draft.recipe().data), config)
    limit = min(architecture(config).position_limit or LONGEST, LONGEST)
    with tempfile.TemporaryDirectory() as store:
        if "data.max_length" not in draft.given:
            _, uncut = _prepared(draft, {"store": store, "data.max_length": limit})
            _choose_length(draft, uncut.audit, limit)
        pinned, data = _prepared(draft, {"store": store})
        _choose_stop_rows(draft, pinned, data)
    for choice in pinned.choices(data.audit):
        if not choice.can_be_auto:
            draft.choose(choice.key, choice.value, choice.reason)
        else:
            draft.choose(choice.key, "auto", f"For this model and data it is {choice.shown}. {choice.reason}")
    return data.audit


def _first_rows(source: DataSource) -> list[Any]:
    records = SourceReader(locate("data.train.0", source)).records()
    return [record.value for _, record in itertools.islice(records, ROWS_SEEN)]


def _samples(draft: Draft, rows: list[Any], example_type: ExampleType) -> list[Sample]:
    """Read the rows as samples for this type of example. Return none unless most of them suit it."""
    parser = RowParser(draft.recipe().data.train[0], chat=True, example_type=example_type)
    samples = []
    for row in rows:
        try:
            _, sample = parser.read(row)
        except (BadRow, BadInput):  # The audit will say why.
            continue
        if len(sample.answers) >= example_type.answers:
            samples.append(sample)
    return samples if 2 * len(samples) > len(rows) else []


def _choose_languages(draft: Draft, rows: list[Any]) -> None:
    pair = rows[0].get("translation") if rows and isinstance(rows[0], dict) else None
    if isinstance(pair, dict) and len(pair) == 2 and not _samples(draft, rows, SINGLE):
        draft.choose(
            "data.train.0.languages", list(pair), "From the first language to the second. Swap them if need be."
        )


def _label_column(draft: Draft, rows: list[Any]) -> str | None:
    """Return the column whose name says that it is a verdict or a class, unless the recipe says what to do with it."""
    source = draft.recipe().data.train[0]
    settled = set(map(fold_key, [*source.ignore, *source.where, *named_columns(source)]))
    names = (name for row in rows if isinstance(row, dict) for name in row)
    return next((name for name in names if fold_key(name) in LABEL_NAMES - settled), None)


def _choose_use_of_label(draft: Draft, rows: list[Any]) -> None:
    """Beside a text or a prompt alone, a label is the answer. Beside an answer, 0 and 1 may be a verdict or a class."""
    label = _label_column(draft, rows)
    source = draft.recipe().data.train[0]
    if label is None or "method" in draft.given:
        return
    labelled = [row for row in rows if isinstance(row, dict) and row.get(label) is not None]
    roles = {ROLE_OF.get(fold_name(name)): name for row in labelled for name in row} | source.columns | source.template
    if roles.keys().isdisjoint({"completion", "messages", "chosen"}) and not source.languages:
        asked = next((roles[role] for role in ("prompt", "text", "input") if role in roles), None)
        if asked and not (source.columns or source.template):
            reason = "The model learns to answer each text with its label."
            draft.choose("data.train.0.columns", {"prompt": asked, "completion": label}, reason)
        return
    is_zero_or_one = all(as_bool(row[label]) is not None for row in labelled)
    if is_zero_or_one and not _are_thumbs(rows, label) and "chosen" not in roles:
        judging = next(name for name, method in suggested_methods().items() if method.example_type.is_judged)
        raise BadInput(
            f"{label} is 0 or 1, which may be a thumb or a class. If 1 marks a good answer, add --set "
            f"method={judging}. If not, add --set 'data.train.0.ignore=[{label}]'"
        )


def _are_thumbs(rows: list[Any], label: str) -> bool:
    values = [row[label] for row in rows if isinstance(row, dict) and row.get(label) is not None]
    return all(str(value).strip().lower() in ("true", "false") for value in values)


def _choose_method(draft: Draft, rows: list[Any]) -> None:
    """Choose the first suggested method that the rows suit. If they suit none, the last one's audit will say why."""
    if "method" in draft.given:
        return
    label = _label_column(draft, rows)
    is_class = label is not None and not _are_thumbs(rows, label)
    methods = suggested_methods()
    suited = [
        name
        for name, method in methods.items()
        if not (is_class and method.example_type.is_judged) and _samples(draft, rows, method.example_type)
    ]
    if not suited and _samples(draft, rows, PROMPT):
        raise BadInput(
            "the rows have prompts and no answers, so say what is to judge the model's own: "
            "--set method=grpo --set 'grpo.rewards=[FILE.py:FUNCTION]', or a teacher with "
            "--set method=distill --set distill.teacher=MODEL --set distill.on_policy=true"
        )
    name = suited[0] if suited else list(methods)[-1]
    draft.choose("method", name, str(methods[name].suggested_because))


def _choose_template(draft: Draft, rows: list[Any], tokenizer: Any, config: Config) -> None:
    recipe = draft.recipe()
    samples = _samples(draft, rows, method_of(recipe).example_type)
    conversations = [sample for sample in samples if not isinstance(sample.prompt, str)]
    if not conversations or not recipe.data.chat or recipe.data.chat_template:
        return
    reason = _template_problem(TextEncoder(tokenizer, recipe.data), conversations)
    if not reason:
        return
    vocabulary = tokenizer.get_vocab()
    if "[INST]" in vocabulary and tokenizer.chat_template:
        draft.choose("data.chat_template", "mistral", reason)
        return
    draft.choose("data.chat_template", "chatml", reason)
    missing = [token for token in CHATML_TOKENS if token not in vocabulary]
    if missing:
        draft.choose("model.add_tokens", missing, "The template's marks of a turn, which the model lacks.")
    if missing or not tokenizer.chat_template:
        tables = list(TABLES)
        if architecture(config).per_layer:
            tables.append("embed_tokens_per_layer")
        draft.choose("model.lora.also_train", tables, "So that the model can learn the marks of a turn.")


def _template_problem(encoder: TextEncoder, conversations: list[Sample]) -> str | None:
    if not encoder.tokenizer.chat_template:
        return "The model has no chat template of its own."
    failures = 0
    for sample in conversations:
        try:
            encoder.passages(sample)
        except BadRow:
            failures += 1
        except BadInput as error:
            return f"In place of the model's own: {str(error).partition(';')[0]}."
    return "The model's own template cannot write these rows." if 10 * failures > len(conversations) else None


def _prepared(draft: Draft, changes: dict[str, Any]) -> tuple[Pinned, Prepared]:
    """Pin the draft's recipe and prepare its data. This refuses what a run would refuse of the model and the data."""
    recipe = draft.recipe(changes)
    method = method_of(recipe)
    pinned = pin_recipe(pin_data(recipe, method.example_type))
    preflight.check_models(pinned)
    method.check(pinned.recipe)
    try:
        return pinned, pinned.prepare()
    except BadInput as error:
        example = "--set 'data.train.0.columns={prompt: A, completion: B}'"
        raise BadInput(f"{error}\ninit takes a recipe's keys with --set, as in {example}") from None


def _choose_length(draft: Draft, audit: Audit, limit: int) -> None:
    assert audit["train"]
    lengths = audit["train"]["lengths"]
    reason = f"Half of the rows have at most {lengths['median']:,} tokens, and 99 in 100 at most {lengths['p99']:,}."
    draft.choose("data.max_length", min(audit["suggested_max_length"], limit), reason)


def _choose_stop_rows(draft: Draft, pinned: Pinned, data: Prepared) -> None:
    assert data.train
    if not unlearnable_stop(pinned.recipe, pinned.model, Rows(data.train)):
        return
    draft.choose("model.lora.also_train", TABLES, "Otherwise the model could not learn to end its turn.")
    if problem := unlearnable_stop(draft.recipe(), pinned.model, Rows(data.train)):  # The user has set model.lora.
        raise BadInput(problem)
