"""Do the work of the Prepare stage: read and tokenise the rows, then choose, pack, write and describe them."""

import datetime
import tempfile
from collections import Counter
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from tpu_engine.data import model_facts
from tpu_engine.data.audit.compute import (
    count_as_trained_on,
    describe_rows,
    describe_source,
    suggested_max_length,
    trained_on_note,
    truncation_note,
)
from tpu_engine.data.audit.records import Audit, CopyFigures, PackedFigures, SideAudit
from tpu_engine.data.chat.tokenizer import is_stop_token, on_day, recipe_tokenizer
from tpu_engine.data.encoding.example_types import ExampleType
from tpu_engine.data.encoding.images import ImageTextEncoder
from tpu_engine.data.encoding.seq2seq import Seq2SeqEncoder
from tpu_engine.data.encoding.text import TextEncoder
from tpu_engine.data.images.processor import ImageReader
from tpu_engine.data.packed import holdout, row_keys
from tpu_engine.data.packed.packing import pack
from tpu_engine.data.packed.pool import ExamplePool
from tpu_engine.data.record import BadRow
from tpu_engine.data.rows import FORMAT, ArrayWriter
from tpu_engine.data.sources.locate import LocatedSource
from tpu_engine.errors import BadInput
from tpu_engine.protocol.progress import Progress
from tpu_engine.recipe import Recipe
from tpu_engine.recipe.data import Data
from tpu_engine.recipe.defaults import is_packed, packed_width
from tpu_engine.storage import store

EXAMPLES_AT_ONCE = 256


class BuiltData(NamedTuple):
    digests: dict[str, str]
    """Each side that has rows has a digest. That of `eval` also covers the rows left out for having been trained on."""
    audit: Audit


class _Side(NamedTuple):
    """A side has the examples that were chosen for `train` or for `eval`."""

    name: str
    examples: np.ndarray
    copies: CopyFigures
    trained_on: np.ndarray = np.zeros(0, np.int64)
    """These evaluation rows are not among `examples`, because they are trained on."""


def build(
    recipe: Recipe,
    example_type: ExampleType,
    sources: list[LocatedSource],
    model_folder: Path,
    folder: str,
    earlier: np.ndarray,
    day: datetime.date,
    position_limit: model_facts.PositionLimit,
    images: ImageReader | None,
) -> BuiltData:
    """Write `train` and `eval` under `folder`.

    `earlier` has the keys of the rows that the model has trained on. `day` is the date for a template that prints it.
    """
    data = recipe.data
    scratch_dir = store.cache_dir("scratch")
    with tempfile.TemporaryFile(dir=scratch_dir) as scratch, tempfile.TemporaryFile(dir=scratch_dir) as image_scratch:
        tokenizer = recipe_tokenizer(model_folder, recipe)
        if day != datetime.date.today() and isinstance(tokenizer.chat_template, str):
            tokenizer.chat_template = on_day(tokenizer.chat_template, day)
        encoder = _encoder(tokenizer, data, images, image_scratch)
        vocab_size = model_facts.vocab_size(model_folder) or len(encoder.tokenizer)
        pool = ExamplePool(
            scratch, encoder, encoder.example_type(example_type), data, vocab_size, bool(recipe.evaluate.metrics)
        )
        for source in sources:
            may_be_scored = source.side == "eval" or data.eval is None
            pool.add(source, for_metrics=may_be_scored)
        _check_end_of_turn(pool)
        _check_positions(position_limit, min(data.max_length, int(pool.index["needed"].max())))
        digests = {}
        audits = {}
        train, whole_eval = _choose(pool, recipe)
        trained = row_keys.merged(pool.keys(train.examples), earlier)
        evaluation = _without_trained(pool, whole_eval, trained, by_tokens=len(earlier) > 0)
        row_keys.write_keys(store.join(folder, row_keys.TRAINED_FILE), trained)
        row_keys.write_keys(store.join(folder, row_keys.SCORED_FILE), pool.keys(evaluation.examples))
        del trained
        sides = [side for side in (train, evaluation) if len(side.examples)]
        for side in sides:
            digests[side.name], audits[side.name] = _build_side(pool, side, recipe, store.join(folder, side.name))
        if len(evaluation.trained_on):
            with tempfile.TemporaryDirectory(dir=scratch_dir) as unused:
                digests["eval"], _ = _build_side(pool, whole_eval, recipe, unused)
        cut_notes = filter(None, (truncation_note(pool, side.name, side.examples) for side in sides))
        context = model_facts.context_length(model_folder)
        report: Audit = {
            "train": audits.get("train"),
            "eval": audits.get("eval"),
            "max_length": data.max_length,
            "suggested_max_length": suggested_max_length(pool, context),
            "notes": [*_notes(pool, audits.get("eval"), context), *cut_notes],
        }
        if encoder.conversations and encoder.switched_to_thinking == encoder.conversations:
            report["thinking_switch"] = str(encoder.chat.dialect.thinking_switch)
    return BuiltData(digests, report)


def _encoder(tokenizer: Any, data: Data, images: ImageReader | None, scratch: IO[bytes]) -> TextEncoder:
    if images:
        return ImageTextEncoder(tokenizer, data, images, scratch)
    if data.max_image_tokens:
        raise BadInput("data.max_image_tokens: this model takes no images")
    if tokenizer.target_start is not None:
        if data.truncation == "split":
            raise BadInput("data.truncation: split is for plain text, and this model reads a source and a target")
        return Seq2SeqEncoder(tokenizer, data)
    return TextEncoder(tokenizer, data)


def _check_end_of_turn(pool: ExamplePool) -> None:
    """Refuse to train answers to end with something at which no generation would stop."""
    chat = pool.encoder.used_chat
    if chat is None or pool.example_type.is_only_read:
        return
    if not is_stop_token(pool.encoder.tokenizer, chat.end_of_turn):
        raise BadInput(
            f"the chat template ends turns with {chat.end_of_turn}, which is not one token, so the model would never "
            "stop; list the template's marks in model.add_tokens, or end the assistant's turns with {{ eos_token }}"
        )


def _check_positions(limit: model_facts.PositionLimit, longest: int) -> None:
    if 0 < limit.tokens < longest:
        raise BadInput(f"data.max_length: a row has {longest} tokens, and the model is {limit}; set {limit.tokens}")


def _choose(pool: ExamplePool, recipe: Recipe) -> list[_Side]:
    """Divide the examples into `train` and `eval`, and drop the duplicates that the recipe does not want."""
    data = recipe.data
    keys = pool.index["key"]
    train_count = sum(len(tally.examples) for tally in pool.tallies if tally.source.side == "train")
    is_train = np.arange(len(keys)) < train_count  # The training sources are read first.
    is_copy = np.concatenate([holdout.repeats(keys[is_train]), holdout.repeats(keys[~is_train])])
    overlaps = is_train & np.isin(keys, keys[~is_train])
    is_eval = _held_out_slice(pool, recipe) if data.eval is None else ~is_train

    kept = np.ones(len(keys), bool)
    if data.remove_overlap:
        pool.count_as_dropped(np.flatnonzero(overlaps), BadRow("in_eval", "the evaluation data has the same row"))
        kept &= ~overlaps
    if data.generations:
        prompts = pool.index["prompt_key"]
        is_asked = kept & ~is_eval & np.isin(prompts, prompts[is_eval])
        pool.count_as_dropped(np.flatnonzero(is_asked), BadRow("in_eval", "its prompt is held out"))
        kept &= ~is_asked
    if data.remove_duplicates:
        pool.count_as_dropped(np.flatnonzero(is_copy & kept), BadRow("duplicate", "an earlier row is the same"))
        kept &= ~is_copy
    if data.train and not (kept & ~is_eval).any():
        cause = "data.remove_overlap" if data.remove_overlap else "data.train"
        raise BadInput(f"{cause} leaves nothing to train on: the evaluation data has every row")

    def copies(on_side: np.ndarray) -> CopyFigures:
        examples = np.flatnonzero(is_copy & on_side)
        return {"duplicates": len(examples), "duplicates_rows": pool.first_places(examples)}

    train = _Side("train", np.flatnonzero(kept & ~is_eval), copies(~is_eval))
    train.copies["overlap"] = int(overlaps.sum())
    train.copies["overlap_rows"] = pool.first_places(np.flatnonzero(overlaps))
    evaluation = _Side("eval", np.flatnonzero(kept & is_eval), copies(is_eval))
    evaluation.copies["held_out"] = data.eval is None
    return [train, evaluation]


def _held_out_slice(pool: ExamplePool, recipe: Recipe) -> np.ndarray:
    """Return a mask of the held-out rows. A generating source has held out its prompts already."""
    is_made = np.zeros(len(pool.index), bool)
    is_held_out = np.zeros(len(pool.index), bool)
    for tally in (tally for tally in pool.tallies if tally.source.is_made):
        is_made[tally.examples.start : tally.examples.stop] = True
        is_held_out |= pool.is_from(tally.source.files[-1])
    if not is_made.all():
        is_held_out[~is_made] = holdout.hold_out(pool.index["key"][~is_made], recipe.data.holdout, recipe.seed)
    return is_held_out


def _without_trained(pool: ExamplePool, side: _Side, trained: np.ndarray, by_tokens: bool) -> _Side:
    """Remove the rows that are trained on from the evaluation side.

    If that is all of them, they stay, and the side's figures say so.
    """
    is_trained = row_keys.is_among(pool.keys(side.examples), trained)
    if by_tokens:
        is_trained |= row_keys.is_among(row_keys.keys_of_tokens(map(pool.first_piece, side.examples)), trained)
    side.copies["is_training_data"] = bool(is_trained.all())
    if is_trained.all():
        return side
    return side._replace(examples=side.examples[~is_trained], trained_on=side.examples[is_trained])


def _build_side(pool: ExamplePool, side: _Side, recipe: Recipe, folder: str) -> tuple[str, SideAudit]:
    """Mix, pack and store one side. Return the digest of what was stored, and the side's audit."""
    tallies = [tally for tally in pool.tallies if tally.source.side == side.name]
    weights = [tally.source.settings.weight for tally in tallies]
    unmixed = [pool.split(tally.own(side.examples)) for tally in tallies]
    by_source = holdout.mix(unmixed, weights, recipe.seed)
    # A held-out slice has no source of its own.
    examples = np.concatenate(by_source) if tallies else pool.split(side.examples)
    rows = describe_rows(pool, tallies, side.examples, np.concatenate(unmixed) if tallies else examples)
    count_as_trained_on(pool, rows, side.trained_on)
    full = recipe.data.max_length * pool.example_type.answers
    capacity = full
    if is_packed(recipe) and pool.example_type.answers:
        lengths = pool.index["length"][examples]
        if side.name == "train":  # Held-out rows are always full, so that runs of any batch size share them.
            capacity = packed_width(recipe, int(lengths.sum()), int(lengths.max()), full)
        order, row_sizes = pack(lengths, capacity, recipe.seed)
        examples = examples[order]
        del order, lengths
    else:
        row_sizes = np.ones(len(examples), np.int64)
    digest, packed = _write(pool, examples, row_sizes, folder, recipe.seed, is_scored=side.name == "eval")
    if capacity < full:
        packed["narrowed_to"] = capacity
    sources = [describe_source(tally, len(own)) for tally, own in zip(tallies, by_source, strict=True)]
    return digest, {**rows, **packed, **side.copies, "sources": sources}


def _write(
    pool: ExamplePool, examples: np.ndarray, row_sizes: np.ndarray, folder: str, seed: int, is_scored: bool
) -> tuple[str, PackedFigures]:
    """Store the examples in this order, `row_sizes` of them to each row. Return their digest and their figures."""

    def column(name: str) -> np.ndarray:
        return pool.index[name][examples]

    starts = {"examples": _starts(column("length")), "rows": _starts(row_sizes)}
    tokens = int(starts["examples"][-1])
    chunks = [examples[first : first + EXAMPLES_AT_ONCE] for first in range(0, len(examples), EXAMPLES_AT_ONCE)]
    progress = Progress("Writing the packed rows", len(examples))

    source = pool.example_type.complete(pool, examples, seed)

    def token_bytes(chunk: np.ndarray) -> bytes:
        progress.advance(len(chunk))
        return source.token_bytes(chunk)

    writer = ArrayWriter(folder)
    writer.write_chunks("tokens", pool.example_type.token.descr, (tokens,), map(token_bytes, chunks))
    # Notes that only metrics read have a digest of their own, since the rows' digest may name a run.
    notes_writer = writer if pool.example_type.prompts_only else ArrayWriter(folder)
    has_notes = pool.example_type.prompts_only or is_scored
    if has_notes:
        note_starts = _starts(column("note"))
        notes_writer.write_chunks("notes", "|u1", (int(note_starts[-1]),), map(pool.note_bytes, chunks))
    for name, values in starts.items():
        writer.write(name, values)
    if has_notes:
        notes_writer.write("note_starts", note_starts)
    if pool.example_type.prompts_only:  # The prompts and their answers stand for these in the digest.
        cell_starts = _starts(column("cells"))
        ArrayWriter(folder).write_chunks("cells", "|u1", (int(cell_starts[-1]),), map(pool.cell_bytes, chunks))
        ArrayWriter(folder).write("cell_starts", cell_starts)
    set_names = [tally.source.settings.name or "" for tally in pool.tallies]
    sets = np.array(set_names)[column("source")] if is_scored and any(set_names) else None
    if sets is not None:
        writer.write("sets", sets)
    extras = pool.encoder.write_extras(column, starts["rows"], writer)

    widest = int(np.diff(starts["examples"][starts["rows"]]).max())
    figures: PackedFigures = {
        "tokens": tokens,
        "supervised_tokens": int(column("supervised").sum()),
        "examples": len(examples),
        "packed_rows": len(row_sizes),
        "fill": round(tokens / len(row_sizes) / widest, 4),
    }
    if pool.example_type.is_judged:
        figures["desirable"] = int(column("is_desirable").sum())
    if sets is not None:
        figures["sets"] = dict(Counter(filter(None, sets.tolist())))
    if "images" in extras:
        figures["images"] = extras["images"]
    digests = {"digest": writer.digest, "notes_digest": notes_writer.digest if has_notes else None}
    store.seal(folder, {**digests, **figures, **extras}, FORMAT)
    return writer.digest, figures


def _starts(sizes: np.ndarray) -> np.ndarray:
    """Return where each item starts if items of these sizes are laid end to end, and then their total."""
    return np.concatenate([[0], np.cumsum(sizes, dtype="<i8")])


def _notes(pool: ExamplePool, evaluation: SideAudit | None, context: int | None) -> list[str]:
    """Return what a person should know about the data before paying, beyond the counts."""
    data = pool.data
    tokenizer = pool.encoder.tokenizer
    notes = []
    if pool.example_type.takes_text and any("preference" in tally.layouts for tally in pool.tallies):
        notes.append("the rows are preference pairs, and this method trains on the chosen answer only")
    if data.eval is None and not evaluation:
        notes.append("there are too few different rows to hold any out, so nothing is evaluated")
    if evaluation and (note := trained_on_note(evaluation)):
        notes.append(note)
    if context and min(data.max_length, pool.index["needed"].max()) > context:
        notes.append(f"some rows are longer than the model's context of {context} tokens; lower data.max_length")
    if chat := pool.encoder.used_chat:
        notes += [f"{count} {note}" for note, count in chat.notes.items()]
        if "strftime_now" in str(tokenizer.chat_template):
            notes.append(
                "the chat template can print today's date, so the same rows in another store may start a new run"
            )
    elif data.chat_options:
        raise BadInput("data.chat_options is for the chat template, and no row uses it")
    return notes
