"""Tiny models that call tools: one whose turns a test writes, and one that draws them."""

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import AddedToken, Tokenizer

from tests import tiny
from tests.tpu_engine.generation.whole_pass import log_probs_after
from tpu_engine.generation.sequences import Completion
from tpu_engine.methods import sampling_source


def add_tokens(folder, tokens, special):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(token, special=special, normalized=False) for token in tokens])
    tokenizer.save(str(folder / "tokenizer.json"))
    return [tokenizer.token_to_id(token) for token in tokens]


class ScriptedEngine:
    """This gives each sequence the turns that a script has for its stream, with the model's own log-probabilities."""

    most_tokens = 10**6

    def __init__(self, model, script):
        self.model = model
        self.script = [list(turns) for turns in script]
        self.waiting = []

    def add(self, sequence):
        self.waiting.append(sequence)

    def resume(self, sequence, ids, sampling):
        sequence.tokens += ids
        sequence.sampling = sampling
        self.add(sequence)

    def remove(self, sequence):
        assert sequence not in self.waiting

    @property
    def has_work(self):
        return bool(self.waiting)

    def visit(self, most_steps):
        sequence = self.waiting.pop()
        ids = self.script[sequence.seed.stream].pop(0)[: sequence.sampling.max_new_tokens]
        first = len(sequence.tokens) - 1
        sequence.tokens += ids
        padded = sequence.tokens + [0] * (-len(sequence.tokens) % 1024)
        table = log_probs_after(self.model.setup, self.model.weights, padded)
        sequence.answer = Completion(ids, table[np.arange(first, first + len(ids)), ids].tolist())
        return [sequence]


def follow(monkeypatch, script):
    monkeypatch.setattr(sampling_source, "engine_for", lambda model, *_: ScriptedEngine(model, script))


def call_of(name, arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def write_caller(folder, turns):
    """Each turn is one token, which the model draws at random and follows with its stop token."""
    tiny.write_model(folder, vocab_size=272, tie_word_embeddings=False, max_position_embeddings=2048)
    ids = add_tokens(folder, turns, special=False)
    (stop,) = add_tokens(folder, ["<|im_end|>"], special=True)
    weights = {name: 0.2 * x if x.ndim == 2 else x for name, x in load_file(folder / "model.safetensors").items()}
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1
    embedding[ids, :2] = 0, 1
    head[ids, 0] = head[stop, 1] = 6
    save_file(weights, folder / "model.safetensors")


def write_agent(folder, code, turns, method="grpo", rows=8, **sections):
    """A project whose model says these turns, with `code` as agent.py."""
    data = {"chat_template": "chatml", "max_length": 1024, "max_completion_length": 256, **sections.pop("data", {})}
    recipe = tiny.write_project(folder, method=method, data=data, **sections)
    write_caller(folder / "model", turns)
    (folder / "agent.py").write_text(code)
    tiny.write_rows(folder / "train.jsonl", [{"prompt": "Go.", "seed": seed} for seed in range(rows)])
    tiny.write_rows(folder / "eval.jsonl", [{"prompt": "Go.", "seed": -1 - seed} for seed in range(4)])
    return recipe


COUNTER = '''
import random, time

class Counter:
    def reset(self, seed, **columns):
        self.count = seed

    def up(self) -> int:
        """Count up."""
        time.sleep(random.random() / 20)
        self.count += 1
        return self.count

    def broken(self) -> int:
        """Fail."""
        raise KeyError("no")

    def get_reward(self):
        return self.count
'''
COUNTER_TURNS = [call_of("up"), call_of("broken"), "Done."]
