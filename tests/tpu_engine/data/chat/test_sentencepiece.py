import json

import sentencepiece

from tests import tiny
from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tokenizer import load_tokenizer
from tpu_engine.recipe.data import Data


def test_a_folder_with_only_tokenizer_model_gives_sentencepieces_ids(tmp_path):
    lines = [f"{row['prompt']} {row['completion']}" for row in tiny.chat_rows(200)]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_prefix=tmp_path / "tokenizer",
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
    )
    (tmp_path / "config.json").write_text(json.dumps(tiny.CONFIG | {"vocab_size": 330}))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    text = "12 green NAÏVE trees ☃"
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text, add_bos=True)
    assert ChatFormat(load_tokenizer(tmp_path, Data()), Data()).prompt_ids(text) == expected
