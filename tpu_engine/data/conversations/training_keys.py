"""Other trainers have keys that say whether or what to train. Each of them is honoured here, or refused by name."""

from typing import Any

from tpu_engine.data.columns import as_bool, is_empty, maybe_from_json
from tpu_engine.data.conversations.fields import Entry, Fields, KeyLog, fold_key
from tpu_engine.data.record import BadRow, Row
from tpu_engine.errors import BadInput

WEIGHTS = {"weight", "lossweight", "lossscale", "sampleweight"}
SWITCHES = {"loss", "train", "training", "trainable", "lossmask", "stepmask", "steplossmask", "computeloss", "learn"}
OFF_SWITCHES = {"masked", "noloss", "ignoreloss"}  # In these, true means "do not train".
VERDICTS = {"label", "ktotag", "ktolabel", "desirable"}  # In these, false marks a bad answer.
NOT_OF_PROMPTS = sorted(VERDICTS | SWITCHES | OFF_SWITCHES)  # These say what to train on, not what to answer.
MASKS = {"traindetail", "trainingdetail", "mask", "completionmask", "assistantmask", "assistantmasks"}
IMAGES = {"image", "images"}
MEDIA = IMAGES | {"video", "videos", "audio", "audios"}
TEMPLATE_OPTIONS = {"chattemplatekwargs", "enablethinking"}
REASONING = ("reasoningcontent", "reasoning", "thinking", "thought", "reasoningtext")

_REASONING_SETTINGS = {"on", "off", "true", "false", "yes", "no", "0", "1", "none", "low", "medium", "high"}
_IN_MESSAGES = WEIGHTS | SWITCHES | OFF_SWITCHES | VERDICTS | MASKS | MEDIA
_IN_ROWS = _IN_MESSAGES | TEMPLATE_OPTIONS | {*REASONING, "labels"}
_WHOLE_TURNS = "a turn is trained on whole or not at all (weight 1 or 0)"
_WHOLE_ROWS = "a row is trained on whole or not at all (weight 1 or 0), and only a source has a weight of its own"
NO_IMAGES = "this model takes no images"
NO_VIDEO = "podtune takes no video or audio"
_IMAGES_IN_TURN = "a turn's images are read only from its parts, or from the row's `images`"


def refusal(place: str, entry: Entry, why: str, to_ignore: str | None = None) -> BadInput:
    """Make the error for a key that cannot be honoured. `to_ignore` is its name in `ignore`, if that is another."""
    also = ", also where it switches training off" if fold_key(entry.key) in WEIGHTS | SWITCHES | OFF_SWITCHES else ""
    return BadInput(
        f"{place} is {entry.value!r:.60}, but {why}; "
        f"to train as if it were not there{also}, give the source `ignore: [{to_ignore or entry.key.strip()}]`"
    )


def is_trained(fields: Fields, role: str) -> bool | None:
    """Return whether a turn, a part or a call asks to be trained on, or None if it says nothing."""
    says = None
    for entry in fields.take_unignored(_IN_MESSAGES):
        name = fold_key(entry.key)
        place = f"{fields.place}.{entry.key}"
        switch = _switch(entry)
        to_ignore = fields.log.name_inside(entry.key)
        if name in MEDIA:
            raise refusal(place, entry, _IMAGES_IN_TURN if name in IMAGES else NO_VIDEO, to_ignore)
        if name in VERDICTS and (switch is None or role != "assistant"):  # It names a class, and is no verdict.
            fields.log.add_unused(place)
        elif name in MASKS or switch is None:
            raise refusal(place, entry, _WHOLE_TURNS, to_ignore)
        elif switch and role != "assistant" and name not in WEIGHTS:
            raise refusal(place, entry, "only the assistant's turns can be trained on", to_ignore)
        elif role == "assistant" or name == "weight":
            says = switch and says is not False
    return says


def _switch(entry: Entry) -> bool | None:
    switch = as_bool(entry.value)
    return not switch if switch is not None and fold_key(entry.key) in OFF_SWITCHES else switch


def bears_on_training(column: str) -> bool:
    return fold_key(column) in _IN_ROWS


class ColumnGuard:
    """A guard checks those columns of a source's rows that no layout reads, and whose names bear on training."""

    def __init__(self, log: KeyLog, prompts_only: bool) -> None:
        self.log = log
        self.prompts_only = prompts_only
        self._labels: dict[str, set[bool | None]] = {}

    def check(self, row: Row, columns: list[str], has_one_answer: bool) -> None:
        """Raise `BadRow` for a row that asks to be left out, and `BadInput` for one that asks what cannot be done."""
        entries = [Entry(name, row[name]) for name in columns if not is_empty(row[name])]
        for entry in entries:
            if self._is_switch(entry) and _switch(entry) is False:
                raise BadRow("switched_off", f"{entry.key} is {entry.value}")
        for entry in entries:
            name = fold_key(entry.key)
            if why := self._objection(name, entry):
                raise refusal(entry.key, entry, why)
            if has_one_answer and name in VERDICTS:
                self._note_label(entry)
            if has_one_answer and name in REASONING and isinstance(entry.value, str) and not self.prompts_only:
                raise refusal(entry.key, entry, _why_not_reasoning(entry))
            if not (self.prompts_only or (self._is_switch(entry) and _switch(entry))):
                self.log.add_unused(entry.key)

    def finish(self) -> None:
        """Refuse a source whose labels are all 0 or 1, and not all 1. With other values, a 0 may be a class."""
        for column, seen in self._labels.items():
            if False in seen and None not in seen:
                raise _unwanted(column, "0 in some rows and is never more than 1", "1")

    def _is_switch(self, entry: Entry) -> bool:
        name = fold_key(entry.key)
        return name in SWITCHES or name in OFF_SWITCHES or (name in WEIGHTS and not self.prompts_only)

    def _objection(self, name: str, entry: Entry) -> str | None:
        value = maybe_from_json(entry.value)
        if name in MEDIA and not is_empty(value):
            return NO_IMAGES if name in IMAGES else NO_VIDEO
        if name in TEMPLATE_OPTIONS and not is_empty(value):
            return "the chat template's variables are the same for all rows, and are set in data.chat_options"
        if self.prompts_only:  # The rest go to the reward functions.
            return None
        if name in WEIGHTS and _is_number(value) and as_bool(value) is None:
            return _WHOLE_ROWS
        is_mask = name in WEIGHTS | SWITCHES | MASKS
        if isinstance(value, list) and (is_mask or (name == "labels" and -100 in value)):
            return "podtune finds the labels itself, and a turn is left out by its own `weight: 0`"
        return None

    def _note_label(self, entry: Entry) -> None:
        if str(entry.value).strip().lower() == "false":
            raise _unwanted(entry.key, "false", "true")
        if not self.prompts_only:
            self._labels.setdefault(entry.key, set()).add(as_bool(entry.value))


def _why_not_reasoning(entry: Entry) -> str:
    if entry.value.strip().lower() in _REASONING_SETTINGS:
        return "reasoning is trained on wherever the messages have it, and a template's switch is in data.chat_options"
    return f"it is trained on as the answer's reasoning only with `columns: {{reasoning: {entry.key}}}`"


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _unwanted(column: str, value: str, good: str) -> BadInput:
    return BadInput(
        f"{column} is {value}, which marks an unwanted answer, and it would be taken for a good one. Such rows are for "
        f"`method: kto`. To train on the good answers alone, give the source "
        f"`where: {{{column}: {good}}}`; if the column means something else, `ignore: [{column}]`"
    )
