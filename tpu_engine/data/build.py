"""The work of the Prepare stage: read and tokenise, choose, pack, write and describe."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from tpu_engine import store
from tpu_engine.data import audit, example_selection
from tpu_engine.data.forms import FORMS
from tpu_engine.data.images import WithImages, takes_images
from tpu_engine.data.packing import pack
from tpu_engine.data.pool import Pool, Reading
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import FORMAT
from tpu_engine.data.seq2seq import SourceAndTarget
from tpu_engine.data.sources import Located
from tpu_engine.data.tokenizer import Encoder, load_tokenizer, model_config, stop_ids
from tpu_engine.errors import BadInput
from tpu_engine.models.config import read_config
from tpu_engine.models.families import architecture
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data


def build(recipe: Recipe, sources: list[Located], model_folder: Path, folder: str) -> dict[str, Any]:
    """Write `train` and `eval` under `folder`. Returns the digest of each that exists, and the audit."""
    data = recipe.data
    spare = store.cache_dir("scratch")
    with tempfile.TemporaryFile(dir=spare) as scratch, tempfile.TemporaryFile(dir=spare) as image_scratch:
        encoder = _encoder(model_folder, data, image_scratch)
        vocab_size, context = _model_limits(model_folder, encoder)
        pool = Pool(scratch, encoder, encoder.form(FORMS[recipe.method]), data, vocab_size)
        for located in sources:
            pool.add(located)
        _check_positions(model_folder, min(data.max_length, int(pool.index["needed"].max())))
        used, findings = _choose(pool, recipe)
        report: dict[str, Any] = {"train": None, "eval": None}
        digests = {}
        for side, mask in used.items():
            if not mask.any():
                continue
            readings = [reading for reading in pool.readings if reading.located.side == side]
            examples = np.flatnonzero(mask)
            parts = [examples[slice(*examples.searchsorted([r.examples.start, r.examples.stop]))] for r in readings]
            parts = example_selection.mix(parts, [reading.located.source.weight for reading in readings], recipe.seed)
            digests[side], written = _write(pool, np.concatenate(parts or [examples]), recipe, store.join(folder, side))
            described = [audit.describe_source(r, len(part)) for r, part in zip(readings, parts, strict=True)]
            report[side] = (
                audit.describe_side(pool, readings, examples) | written | findings[side] | {"sources": described}
            )
        report |= {
            "max_length": data.max_length,
            "suggested_max_length": audit.suggested_max_length(pool, context),
            "notes": _notes(pool, report, context),
        }
    return {"digests": digests, "audit": report}


def _encoder(folder: Path, data: Data, scratch: IO[bytes]) -> Encoder:
    tokenizer = load_tokenizer(folder, data)
    if takes_images(folder):
        return WithImages(tokenizer, data, folder, scratch)
    if data.max_image_tokens:
        raise BadInput("data.max_image_tokens: this model takes no images")
    return (Encoder if tokenizer.target_start is None else SourceAndTarget)(tokenizer, data)


def _check_positions(folder: Path, longest: int) -> None:
    """Learned positions end. Other models only get worse past their context, which is worth a note."""
    try:
        limit = architecture(read_config(str(folder / "config.json"))).max_positions
    except BadInput:  # The stages that need the model say why.
        return
    if 0 < limit < longest:
        raise BadInput(f"data.max_length: a row has {longest} tokens, and the model has {limit} positions; set {limit}")


def _model_limits(folder: Path, encoder: Encoder) -> tuple[int, int | None]:
    config = model_config(folder)
    config |= config.get("text_config") or {}
    context = config.get("max_position_embeddings") or config.get("n_positions") or config.get("max_seq_len")
    return config.get("vocab_size") or len(encoder.tokenizer), context


def _choose(pool: Pool, recipe: Recipe) -> tuple[dict[str, np.ndarray], dict[str, dict[str, Any]]]:
    """A mask of each side's examples, and what was found about copies."""
    data, keys = recipe.data, pool.index["key"]
    is_train = np.arange(len(keys)) < sum(len(r.examples) for r in pool.readings if r.located.side == "train")
    is_copy = np.concatenate([example_selection.repeats(keys[is_train]), example_selection.repeats(keys[~is_train])])
    overlaps = is_train & np.isin(keys, keys[~is_train])
    is_eval = example_selection.hold_out(keys, data.holdout, recipe.seed) if data.eval is None else ~is_train

    kept = np.ones(len(keys), bool)
    for wanted, mask, why in [
        (data.remove_overlap, overlaps, BadRow("in_eval", "the evaluation data has the same row")),
        (data.remove_duplicates, is_copy, BadRow("duplicate", "an earlier row is the same")),
    ]:
        if wanted:
            for reading in pool.readings:
                _drop(pool, reading, np.flatnonzero(mask & kept), why)
            kept &= ~mask
    used = {"train": kept & ~is_eval, "eval": kept & is_eval}
    if data.train and not used["train"].any():
        raise BadInput("data.remove_overlap leaves nothing to train on: the evaluation data has every row")

    def found(name: str, mask: np.ndarray) -> dict[str, Any]:
        return {name: int(mask.sum()), f"{name}_rows": audit.places(pool, np.flatnonzero(mask))}

    return used, {
        "train": found("duplicates", is_copy & ~is_eval) | found("overlap", overlaps),
        "eval": found("duplicates", is_copy & is_eval) | {"held_out": data.eval is None},
    }


def _drop(pool: Pool, reading: Reading, examples: np.ndarray, why: BadRow) -> None:
    own = examples[(examples >= reading.examples.start) & (examples < reading.examples.stop)]
    reading.places += [place | {"reason": why.reason, "detail": why.detail} for place in audit.places(pool, own)]
    reading.dropped[why.reason] += len(own)


def _write(pool: Pool, examples: np.ndarray, recipe: Recipe, folder: str) -> tuple[str, dict[str, Any]]:
    """Pack and store the examples. Returns the digest of what was stored, and its figures."""
    index, capacity = pool.index, recipe.data.max_length * pool.form.answers
    sizes = np.ones(len(examples), np.int64)
    if recipe.data.packing and pool.form.answers:
        order, sizes = pack(index["length"][examples], capacity, recipe.seed)
        examples[:] = examples[order]
        del order
    token, has_notes = pool.form.token, not pool.form.answers
    counts = {"examples": index["length"][examples], "rows": sizes}
    counts |= {"note_starts": index["note"][examples]} if has_notes else {}
    bounds = {name: np.concatenate([[0], np.cumsum(values, dtype="<i8")]) for name, values in counts.items()}
    total, digest = int(bounds["examples"][-1]), hashlib.sha256()

    def copy(name: str, descr: Any, count: int, span: Callable[[int, int, int], tuple[int, int]]) -> None:
        """From the scratch file; `span` gives the bytes to take from an example's start, length and note."""
        with store.writing(store.join(folder, name)) as path, open(path, "wb") as file:
            np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": (count,)})
            for first in range(0, len(examples), 256):
                entries = index[examples[first : first + 256]][["start", "length", "note"]].tolist()
                file.write(chunk := b"".join(pool.read(*span(*entry)) for entry in entries))
                digest.update(chunk)

    copy("tokens.npy", token.descr, total, lambda start, length, _: (start, length * token.itemsize))
    if has_notes:
        size = int(bounds["note_starts"][-1])
        copy("notes.npy", "|u1", size, lambda start, length, note: (start + length * token.itemsize, note))
    for name, values in bounds.items():
        digest.update(values.data)
        with store.writing(store.join(folder, f"{name}.npy")) as path, open(path, "wb") as file:
            np.save(file, values)
    extras = pool.encoder.write_extras(lambda name: index[name][examples], bounds["rows"], folder, digest)
    figures = {
        "tokens": total,
        "supervised_tokens": int(index["supervised"][examples].sum()),
        "examples": len(examples),
        "packed_rows": len(sizes),
        "fill": round(total / len(sizes) / int(np.diff(bounds["examples"][bounds["rows"]]).max()), 4),
    }
    store.seal(folder, {"digest": digest.hexdigest()[:16], **figures, **extras}, FORMAT)
    return digest.hexdigest()[:16], figures


def _notes(pool: Pool, report: dict[str, Any], context: int | None) -> list[str]:
    """What a person should know before paying, beyond the counts."""
    notes, data, tokenizer = [], pool.data, pool.encoder.tokenizer
    if pool.form.answers == 1 and any("preference" in reading.layouts for reading in pool.readings):
        notes.append("the rows are preference pairs, and method sft trains on the chosen answer only")
    if data.eval is None and not report["eval"]:
        notes.append("there are too few different rows to hold any out, so nothing is evaluated")
    if context and min(data.max_length, pool.index["needed"].max()) > context:
        notes.append(f"some rows are longer than the model's context of {context} tokens; lower data.max_length")
    if chat := vars(pool.encoder).get("chat"):  # Only there if some row was a conversation.
        notes += [f"{count} {note}" for note, count in chat.notes.items()]
        if chat.end_of_turn not in tokenizer.convert_ids_to_tokens(stop_ids(tokenizer)):
            notes.append(
                f"turns end with {chat.end_of_turn}, which is not one token, so generation will not stop at it"
            )
        if "strftime_now" in str(tokenizer.chat_template):
            notes.append(
                "the chat template can print today's date, so preparing again on another day may start a new run"
            )
    elif data.chat_options:
        raise BadInput("data.chat_options is for the chat template, and no row uses it")
    return notes
