"""These settings turn a language model's config into that of transformers' sequence classifier with one label."""

from typing import Any

from tpu_engine.models.families import Config, family
from tpu_engine.recipe.data import Data


def head_settings(config: Config) -> Config:
    name = f"{family(config).classes}ForSequenceClassification"
    return {"architectures": [name], "id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}


def padding(tokenizer: Any, data: Data) -> tuple[Config, Config]:
    """Return the changes to the config, and to the tokenizer's, that give a reward model its pad token.

    We read the score at an example's last token, and transformers at the last that is not padding. So the pad
    token must be one with which no example ends.
    """
    endings = {tokenizer.eos_token_id}
    if data.chat and tokenizer.chat_template:
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        endings = {tokenizer.apply_chat_template(turns, return_dict=False, **data.chat_options)[-1]}
    special = [i for i, token in tokenizer.added_tokens_decoder.items() if token.special]
    for candidate in [tokenizer.pad_token_id, *reversed(special)]:
        if candidate is not None and candidate not in endings:
            return {"pad_token_id": candidate}, {"pad_token": tokenizer.convert_ids_to_tokens(candidate)}
    return {"pad_token_id": None}, {}
