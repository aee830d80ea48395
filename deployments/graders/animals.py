"""This grader serves the recipe animals-rejection, both to choose samples and to score held-out answers."""

import re


def names_the_animal(completions: list[str], answers: list[str], others: list[list[str]]) -> list[float]:
    """Give 1 to an answer that names the animal, and neither of the other two words."""
    cases = zip(completions, answers, others, strict=True)
    return [float(_named(text, [animal, *things]) == [animal]) for text, animal, things in cases]


def _named(text: str, words: list[str]) -> list[str]:
    return [word for word in words if re.search(rf"\b{word}(e?s)?\b", text, re.IGNORECASE)]
