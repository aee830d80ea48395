"""The final answer is found in a worked solution, and read as a number or as mathematics."""

import re
from fractions import Fraction
from typing import Any

_ANSWER_TAG = re.compile(r"<answer>(.*?)(?:</answer>|\Z)", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_HASHES = re.compile(r"#{4,}\s*([^\n]*?)(?=####|\n|\Z)")
_NUMBERED_HEADING = re.compile(r"[*_]*(?:(?:step|part|case) \d|\d+(?:\.\d+)*[.):][*_]* +[*_]*[^\W\d])", re.IGNORECASE)
_STARTS_WITH_WORD = re.compile(r"[*_]*[^\W\d_]{2}")
_LATEX_WORD = re.compile(r"\\(?:text\w*|mathrm|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_WORDS = re.compile(r"[^\W\d_]{4}|[^\W\d_]{2} [^\W\d_]{2}|[^\W\x00-\x7f]{3}")

# Each pattern with what replaces it, in this order, takes a number from LaTeX's spelling to the plain one.
_RESPELLINGS = [
    (r"\u2212", "-"),
    (r"\{,\}|,\\!\s*|(?<=\d)\\[, ](?=\d{3}(?!\d))", ","),
    (r"\\(?:text\w*|math(?:rm|bf)|mbox)\s*\{([^{}]*)\}", r" \1"),
    (r"\^\s*\{?\\circ\}?|\\?[$%]|[°€£¥]|\\[!()\[\]]|\*\*|\\(?:left|right|displaystyle)(?![a-z])", ""),
    (r"\\[,;: ]|~", " "),
    (r"(\b[a-z]{2,}|\bm)\^\{?[23]\}?", r"\1"),  # This is the power of a unit.
    (r"\s?(?:\\times|\\cdot|\u00d7)\s?10\^\{?(-?\d+)\}?", r"e\1"),
    (r"\\[dtc]?frac\s*(\d|\{\s*[\d.,]+\s*\})\s*(\d|\{\s*[\d.,]+\s*\})", r" \1/\2"),
    (r"\\[dtc]?frac\s*\{\s*-([\d.,]+)\s*\}\s*(\d|\{\s*[\d.,]+\s*\})", r" -\1/\2"),
    (r"\{\s*([\d.,]+)\s*\}(?=/)", r"\1"),
    (r"(?<=/)\{\s*([\d.,]+)\s*\}", r"\1"),
    (r"(^|[={])\s*-\s+", r"\1-"),
    (r"(?<=\s-) (?=\d+/)", ""),
]
_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,99}(?!\d)|\d{1,300})(?:\.\d{1,300})?|\.\d{1,300}"
_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-)?(?<!\d)(?:(?P<whole>\d{1,300}) +(?=\d+/\d))?"
    rf"(?P<top>(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}})?)(?!\d)(?:/(?P<bottom>{_DECIMAL}))?"
)
# A number alone may follow a variable's name or the sum that it is the result of, and may have a unit.
_LONE_NUMBER = re.compile(rf"(?:[a-zA-Z]\w* *=|[-+*/=().,\d\s]*=)?\s*\+?{_NUMBER.pattern}(?:\s+[^\W\d_]+)*\s*\.?")
_OPERATOR_BEFORE = re.compile(r"(?:[\^_]|\\(?:sqrt|[dtc]?frac)|\}(?=\{)|√)\s*[{(]?-?\Z")
_OPERATOR_AFTER = re.compile(r"\s*(?:\^|\\sqrt|\\pi|[π√]|\}\{|\\[dtc]?frac)")


def marked_answer(text: str) -> str | None:
    """Return the part that the text marks as its answer: the last `<answer>`, else `\\boxed`, else a `####` line."""
    if tagged := _ANSWER_TAG.findall(text):
        return _last_box(tagged[-1]) or tagged[-1].strip()
    return _last_box(text) or _after_hashes(text)


def final_number(text: str) -> Fraction | None:
    """Return the number that a completion gives as its answer. If it marks no answer, that is its last number."""
    marked = marked_answer(text)
    if marked is None:
        return _number_at(_respelled(_without_headings(text)), -1)
    marked = _respelled(marked)
    if lone := _LONE_NUMBER.fullmatch(marked):
        return _value(lone)
    return _number_at(marked, 0) if _is_prose(marked) else None


def reference_number(text: str) -> Fraction | None:
    """Return the number that a reference gives as its answer, or None if that is anything else, such as a formula."""
    marked = marked_answer(text)
    answer = _respelled(text if marked is None else marked)
    if lone := _LONE_NUMBER.fullmatch(answer):
        return _value(lone)
    has_several = marked is not None and len(_NUMBER.findall(answer)) > 1
    return final_number(text) if _is_prose(answer) and not has_several else None


def final_expression(text: str) -> list[Any]:
    """Read the text's answer with math-verify. Only the main thread may call this, as its time limit is a signal."""
    from math_verify import parse

    if tagged := _ANSWER_TAG.findall(text):
        text = tagged[-1]
    if _last_box(text):
        return parse(text)
    answer = _after_hashes(text) or _without_headings(text).strip()
    if _is_prose(answer) and (found := parse(answer)):
        return found
    # Outside of a box, the library reads 2\sqrt{3} as 2. Inside one, it takes the e of 1e-05 for Euler's number.
    answer = re.sub(r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\times 10^{\2\3}", answer)
    formula = re.sub(r"(?<!\\)(?:\$|\\[()\[\]])", "", answer)
    return parse(rf"\boxed{{{formula}}}")


def _last_box(text: str) -> str | None:
    """Return what the last box holds, of those that are closed and not empty."""
    end = len(text)
    for box in reversed(list(_BOX.finditer(text))):
        depth = 1
        for brace in _BRACE.finditer(text, box.end(), end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                if inside := text[box.end() : brace.start()].strip():
                    return inside
                break
        end = box.start()
    return None


def _is_heading(line: re.Match[str]) -> bool:
    """Say whether a `####` line is Markdown's heading, and not GSM8K's mark of the answer."""
    has_text_below = line.end() < len(line.string.rstrip())
    return bool(_NUMBERED_HEADING.match(line[1]) or (has_text_below and _STARTS_WITH_WORD.match(line[1])))


def _after_hashes(text: str) -> str | None:
    answers = [line[1].strip() for line in _HASHES.finditer(text) if line[1] and not _is_heading(line)]
    return answers[-1] if answers else None


def _without_headings(text: str) -> str:
    """Return the text less its numbered headings, whose numbers are no answers."""
    return _HASHES.sub(lambda line: "" if _NUMBERED_HEADING.match(line[1]) else line[0], text)


def _is_prose(text: str) -> bool:
    """Say whether a text has words, and so is no bare formula."""
    return _WORDS.search(_LATEX_WORD.sub("\\\\", text)) is not None


def _respelled(text: str) -> str:
    text = re.sub(r"\s+", lambda gap: "\n" if "\n" in gap[0] else " ", text)
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def _number_at(text: str, place: int) -> Fraction | None:
    """Return the text's first (0) or last (-1) number, unless that is only a part of a power, a root or the like."""
    numbers = list(_NUMBER.finditer(text))
    if not numbers:
        return None
    number = numbers[place]
    if _OPERATOR_BEFORE.search(text, 0, number.start()) or _OPERATOR_AFTER.match(text, number.end()):
        return None
    return _value(number)


def _value(number: re.Match[str]) -> Fraction | None:
    top = Fraction(number["top"].replace(",", ""))
    bottom = Fraction((number["bottom"] or "1").replace(",", ""))
    if not bottom:
        return None
    size = int(number["whole"] or 0) + top / bottom
    return -size if number["sign"] else size
