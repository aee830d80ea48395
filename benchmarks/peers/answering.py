"""One side of sampling_speed.py: `python answering.py SIDE MODEL SLOTS NEW_TOKENS`, in a folder with prompts.jsonl."""

import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock


def with_podtune(model: str, slots: int, new_tokens: int) -> dict[str, Any]:
    """Run the command's own function, and watch its engine."""
    from flows.cli.generate import generate
    from tpu_engine import inference
    from tpu_engine.generation.sampler import in_order

    found: dict[str, Any] = {"answers": []}

    def watched(engine: Any, sequences: Any) -> Any:
        for answer in in_order(engine, sequences):
            found["answers"].append(answer.ids)
            found["decoded"] = engine.work.decoded
            yield answer

    with mock.patch.object(inference, "in_order", watched):
        generate(model, input="prompts.jsonl", output="answers.jsonl", batch_size=slots, max_new_tokens=new_tokens)
    return found


def with_transformers(model: str, slots: int, new_tokens: int) -> dict[str, Any]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    rows = map(json.loads, Path("prompts.jsonl").read_text().splitlines())
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    answers = []
    for first in range(0, len(chats), slots):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
        batch = tokenizer.apply_chat_template(chats[first : first + slots], **options)
        written = network.generate(**batch, max_new_tokens=new_tokens, do_sample=False)
        for ids in written[:, batch["input_ids"].shape[1] :].tolist():
            answers.append(ids[: [*ids, tokenizer.eos_token_id].index(tokenizer.eos_token_id) + 1])
    return {"answers": answers}


if __name__ == "__main__":
    side, model, slots, new_tokens = sys.argv[1:]
    answer = with_podtune if side == "podtune" else with_transformers
    Path(f"{side}.json").write_text(json.dumps(answer(model, int(slots), int(new_tokens))))
