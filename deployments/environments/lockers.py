"""In this environment the answer can only be looked up, since every episode has a new table."""

import random

COLOURS = ("red", "green", "blue", "yellow", "black", "white")
THINGS = ("apple", "book", "coin", "hat", "key", "lamp", "map", "pen", "ring", "rope", "shoe", "spoon", "watch")


class Lockers:
    def reset(self, colour: str, **columns: object) -> None:
        self.wanted = colour
        self.contents = dict(zip(COLOURS, random.sample(THINGS, len(COLOURS)), strict=True))

    def open_locker(self, colour: str) -> str:
        """Look into a locker.

        Args:
            colour: Its colour.
        """
        if colour not in self.contents:
            raise ValueError(f"there is no {colour} locker")
        return self.contents[colour]


def names_the_thing(completions: list[str], environments: list[Lockers]) -> list[float]:
    """Give 1 if the last turn names what is in the locker that was asked about, and no other thing."""
    rewards = []
    for answer, lockers in zip(completions, environments, strict=True):
        named = [thing for thing in THINGS if thing in answer.lower()]
        rewards.append(float(named == [lockers.contents[lockers.wanted]]))
    return rewards
