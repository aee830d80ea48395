"""Writes the made-up task of the `animals` recipes: name the animal among three words.

python benchmarks/animals.py

The held-out rows have other words than the training rows. Each word is one token of GPT-2's.
"""

import json
import random
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "deployments" / "data"
ANIMALS = """
    dog cat horse cow pig sheep goat lion tiger bear wolf fox deer rabbit mouse rat monkey elephant whale shark
    dolphin snake frog turtle lizard duck chicken eagle owl crow spider bee camel squirrel goose pigeon crab salmon
    gorilla donkey beetle butterfly hawk pony puppy kitten trout moth worm lamb
"""
THINGS = """
    chair table lamp door window bottle spoon fork knife plate cup book pen pencil clock phone car truck bus train
    boat bridge road tower house wall roof floor bed pillow blanket shirt hat shoe coat ring coin key hammer rope
    box bag basket bucket ladder mirror candle guitar piano drum camera radio engine wheel river mountain cloud
    stone desk sofa helmet wallet ticket map flag tent fence brush towel soap oven bowl jacket glove bicycle rocket
"""


def write(name: str, count: int, animals: list[str], things: list[str]) -> None:
    draws = random.Random(0)
    lines = []
    for number in range(count):
        animal = animals[number % len(animals)]
        others = draws.sample(things, 2)
        words = draws.sample([animal, *others], 3)
        prompt = f"Words: {', '.join(words)}. I pick the"
        lines.append(json.dumps({"prompt": prompt, "chosen": f" {animal}", "rejected": f" {others[0]}"}) + "\n")
    (FOLDER / name).write_text("".join(lines))


def write_questions(name: str, count: int, animals: list[str], things: list[str]) -> None:
    """Write the task as questions for a chat model, with what its grader needs."""
    draws = random.Random(0)
    lines = []
    for number in range(count):
        animal = animals[number % len(animals)]
        others = draws.sample(things, 2)
        question = "Which is an animal: {}, {} or {}?".format(*draws.sample([animal, *others], 3))
        lines.append(json.dumps({"question": question, "answer": animal, "others": others}) + "\n")
    (FOLDER / name).write_text("".join(lines))


def held_out(words: str) -> list[str]:
    return words.split()[::3]


def trained_on(words: str) -> list[str]:
    return [word for word in words.split() if word not in held_out(words)]


if __name__ == "__main__":
    write("animals.train.jsonl", 480, trained_on(ANIMALS), trained_on(THINGS))
    write("animals.eval.jsonl", 136, held_out(ANIMALS), held_out(THINGS))
    write_questions("animal-questions.train.jsonl", 300, trained_on(ANIMALS), trained_on(THINGS))
    write_questions("animal-questions.eval.jsonl", 136, held_out(ANIMALS), held_out(THINGS))
