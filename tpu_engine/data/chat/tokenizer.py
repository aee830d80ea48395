"""Load the model's tokenizer with the recipe's template and tokens, and find the tokens at which it stops."""

import datetime
import json
import os
import re
from importlib import resources
from typing import Any

from tokenizers import AddedToken

from tpu_engine.data.chat.dialect import ChatDialect
from tpu_engine.data.model_facts import has_encoder, listed_stop_ids, model_config, start_id
from tpu_engine.errors import BadInput
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import BUNDLED_TEMPLATES, Data
from tpu_engine.recipe.decoding import decode
from tpu_engine.storage import store

RAW_PROMPTS = "podtune_raw_prompts"
"""In an export's tokenizer_config.json, this key says that the model was trained with `data.chat: false`."""


def recipe_template(data: Data) -> str | None:
    """Return the chat template that the recipe gives, whether inline, by name or as a file."""
    if data.chat_template is None or re.search(r"\{[{%]", data.chat_template):
        return data.chat_template
    if data.chat_template in BUNDLED_TEMPLATES:
        return (resources.files(__package__) / "templates" / f"{data.chat_template}.jinja").read_text("utf-8")
    try:
        return decode(store.read_bytes(data.chat_template), data.chat_template)
    except (FileNotFoundError, IsADirectoryError):
        bundled = " and ".join(BUNDLED_TEMPLATES)
        raise BadInput(f"data.chat_template: no file at {data.chat_template}; the bundled ones are {bundled}") from None


def with_options(template: str, data: Data, tokenizer: Any) -> str:
    """Return the chat template with `data.chat_options` as its defaults, so that no caller has to know them."""
    lines = []
    for name, value in data.chat_options.items():
        if not name.isidentifier():  # No template can refer to it.
            continue
        literal = json.dumps(value) if isinstance(value, bool) else ascii(value)
        assignment = f"{{%- set {name} = {literal} %}}"
        if name in tokenizer.special_tokens_map:  # transformers always passes these.
            lines.append(assignment)
        else:
            lines.append(f"{{%- if {name} is not defined or {name} is none %}}{assignment}{{%- endif %}}")
    return "\n".join([*lines, template])  # Chat templates are rendered with trim_blocks, which drops these newlines.


def on_day(template: str, day: datetime.date) -> str:
    """Return the chat template with its clock fixed at this day, if it reads the clock."""
    if "strftime_now" not in template:
        return template
    filters = "".join(f" | replace('%{code}', '{day.strftime('%' + code)}')" for code in "YymdebBaAHMS")
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


def load_tokenizer(folder: str | os.PathLike[str], data: Data) -> Any:
    from transformers import AutoTokenizer  # The import is slow, and a cache hit has no need of it.

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # The Rust library raises nothing narrower for a damaged file.
        raise BadInput(f"model.source: the tokenizer in {folder} cannot be read: {error}") from None
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise BadInput(f"model.source: {folder} has no tokenizer.json")
    if template := recipe_template(data):
        tokenizer.chat_template = template
    config = model_config(folder)
    tokenizer.target_start = start_id(config) if has_encoder(config) else None
    return tokenizer


def recipe_tokenizer(folder: str | os.PathLike[str], recipe: Recipe) -> Any:
    """Load the tokenizer of the recipe's model.

    Added tokens that are not the template's marks become ordinary tokens, so they can be typed in messages, and they
    stay in answers.
    """
    tokenizer = load_tokenizer(folder, recipe.data)
    if own := own_tokens(tokenizer, recipe):
        tokenizer.backend_tokenizer.add_tokens([AddedToken(token, special=False, normalized=False) for token in own])
    return tokenizer


def own_tokens(tokenizer: Any, recipe: Recipe) -> list[str]:
    """Return those of `model.add_tokens` that the template does not write, and that have no role in the tokenizer."""
    tokens = [token for token in recipe.model.add_tokens if token not in tokenizer.all_special_tokens]
    if not (tokens and tokenizer.chat_template):
        return tokens
    dialect = ChatDialect(tokenizer, recipe.data.chat_options)
    return [token for token in tokens if not dialect.writes(token)]


def stop_ids(tokenizer: Any) -> list[int]:
    """Return the ids of EOS, and of the tokens with which the chat template ends the assistant's turn and its calls."""
    try:
        dialect = ChatDialect(tokenizer, {})
        ends = [tokenizer.encode(end, add_special_tokens=False) for end in (dialect.end_of_turn, dialect.end_of_call)]
    except BadInput:  # There is no template, or none that training would have used.
        ends = []
    found = [tokenizer.eos_token_id, *(ids[0] for ids in ends if len(ids) == 1)]
    return [token for token in dict.fromkeys(found) if token is not None]


def generation_stop_ids(tokenizer: Any) -> list[int]:
    """Return the ids that end an answer in evaluation, in `load`, and in transformers after an export."""
    return list(dict.fromkeys(listed_stop_ids(tokenizer.name_or_path) + stop_ids(tokenizer)))


def is_stop_token(tokenizer: Any, text: str) -> bool:
    """Return whether the text is one token, and one at which generation stops."""
    return text in tokenizer.convert_ids_to_tokens(generation_stop_ids(tokenizer))
