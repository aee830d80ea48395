"""KTO's examples. Each is an answer with its label, and also its prompt with the mismatched answer of another.

The mismatched answers serve to estimate the KL. They are dealt out before packing, so that packing cannot change them.
Each example gets the next shorter answer, which fits in its own places. Only the shortest gets one that is cut.
"""

import numpy as np
from numpy.lib.recfunctions import require_fields

from tpu_engine.data.encoding.example_types import ExampleType, StoredExamples, single, to_last_label
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import TOKEN
from tpu_engine.recipe.data import Data

# `Mismatches` fills the last two fields.
JUDGED_TOKEN = np.dtype([*TOKEN.descr, ("desirable", "?"), ("mismatched_ids", "<i4"), ("mismatched_supervised", "?")])


def judged(sequences: list[np.ndarray], data: Data) -> tuple[np.ndarray, int]:
    """Make a desirable example of a prompt and its answer. A pair's rejected side follows as an undesirable one."""
    examples = []
    for whole in sequences:
        tokens, _ = single([whole], data)
        examples.append(require_fields(to_last_label(tokens), JUDGED_TOKEN))
    examples[0]["desirable"] = True
    if len(examples) == 2 and np.array_equal(examples[0]["ids"], examples[1]["ids"]):
        raise BadRow("identical_answers", "chosen and rejected have the same tokens, as far as the length limits allow")
    return np.concatenate(examples), sum(max(len(whole) - data.max_length, 0) for whole in sequences)


class Mismatches:
    """The stored examples, each with its mismatched answer filled in."""

    def __init__(self, pool: StoredExamples, examples: np.ndarray, seed: int) -> None:
        self.pool = pool
        shuffled = np.random.RandomState(seed).permutation(np.unique(examples))
        by_length = shuffled[np.argsort(pool.index["supervised"][shuffled], kind="stable")]
        self.lenders = np.zeros(len(pool.index), np.int64)
        self.lenders[by_length] = np.roll(by_length, 1)

    @property
    def index(self) -> np.ndarray:
        return self.pool.index

    def token_bytes(self, examples: np.ndarray) -> bytes:
        return b"".join(self.tokens(example).tobytes() for example in examples)

    def tokens(self, example: int) -> np.ndarray:
        tokens = self.pool.tokens(example).copy()
        lender = self.pool.tokens(self.lenders[example])
        start = int(tokens["supervised"].argmax())
        answer = lender[lender["supervised"].argmax() :][: len(tokens) - start]
        tokens["mismatched_ids"] = tokens["ids"]
        tokens["mismatched_ids"][start : start + len(answer)] = answer["ids"]
        tokens["mismatched_supervised"][start : start + len(answer)] = answer["supervised"]
        return tokens


JUDGED = ExampleType("judged", 1, judged, JUDGED_TOKEN, is_judged=True, complete=Mismatches)
