"""The champion can be scored on a challenger's rows only if they are those that it would be prompted with."""

from typing import Any

from tasks.checks.pinning import Pinned
from tpu_engine.data.chat.tokenizer import load_tokenizer, recipe_tokenizer, with_options
from tpu_engine.data.preparation import Prepared
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.evaluation.score_names import is_of_a_task
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data
from tpu_engine.storage.model_files import PinnedModel


def check_prompting(challenger: Pinned, data: Prepared, champion: PinnedModel, chat: bool) -> None:
    """Refuse if the champion's tokenizer and template, with its `data.chat`, make other tokens of the held-out rows."""
    recipe = challenger.recipe
    if not data.eval or compares_tasks_only(recipe):  # Harness tasks ask each model through its own template.
        return
    # An export's template has the options that it was trained with as its defaults.
    own = recipe.data.model_copy(update={"chat": chat, "chat_template": None, "chat_options": {}})
    ours = recipe_tokenizer(challenger.model.side_folder(), recipe)
    theirs = load_tokenizer(champion.side_folder(), own)
    differing = _differences(ours, recipe.data, theirs, own)
    as_champion = Pinned(recipe.model_copy(update={"data": own}), champion, {}, made=challenger.made)
    if differing and _held_out_digest(as_champion) != Rows(data.eval).digest:
        raise BadInput(
            f"gate.champion: the champion, {champion.source}, has another {' and '.join(differing)}, so it cannot be "
            "scored fairly on this run's prompts; prompt both alike, use another name, or set `gate.champion: {}`"
        )


def compares_tasks_only(recipe: Recipe) -> bool:
    """Say whether the gate compares with the champion on harness tasks alone, which have rows of their own."""
    compared = recipe.gate.champion if recipe.gate else None
    return bool(compared and all(is_of_a_task(recipe, name) for name in compared))


def _differences(ours: Any, our_data: Data, theirs: Any, their_data: Data) -> list[str]:
    """Name what may make two tokenizers, each under its `data` section, encode a row differently."""
    template = ours.chat_template
    if isinstance(template, str):
        template = with_options(template, our_data, ours)
    elif our_data.chat_options:
        template = {name: with_options(text, our_data, ours) for name, text in (template or {}).items()}
    pairs = {
        "data.chat": (our_data.chat, their_data.chat),
        "data.chat_template or data.chat_options": (template, theirs.chat_template),
        "tokenizer": (_encoding_rules(ours), _encoding_rules(theirs)),
    }
    return [name for name, (first, second) in pairs.items() if first != second]


def _encoding_rules(tokenizer: Any) -> tuple[str, ...]:
    return tokenizer.backend_tokenizer.to_str(), tokenizer.bos_token, tokenizer.eos_token


def _held_out_digest(pinned: Pinned) -> str | None:
    """Return the digest of the held-out rows as this model encodes them, or None if it cannot encode them."""
    try:
        held_out = pinned.prepare().eval
    except BadInput:
        return None
    return Rows(held_out).digest if held_out else None
