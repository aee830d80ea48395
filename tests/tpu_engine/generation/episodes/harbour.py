"""A TRL user's tools, environment and rewards. Both trainers load this very file."""

import asyncio


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a + b


async def tide(port: str) -> dict:
    """Find the next high tide.

    Args:
        port: A port.
    """
    await asyncio.sleep(0)
    if port == "Paris":
        raise ValueError("Paris has no tide")
    return {"port": port, "at": "noon"}


class Berths:
    def reset(self, ship, **columns):
        self.ship = ship
        self.moored = None
        return f" The ship is the {ship}."

    @property
    def never_read(self):
        raise AssertionError

    def moor(self, berth: str) -> str:
        """Moor the ship.

        Args:
            berth: A berth.
        """
        self.moored = berth
        return f"The {self.ship} lies at {berth}." * (200 if berth == "far" else 1)

    def get_reward(self):
        return float(self.moored == "west")


def says_answer(completions, answer, **kwargs):
    last = [completion[-1]["content"] for completion in completions]
    return [None if not text else float(str(wanted) in text) for text, wanted in zip(last, answer, strict=True)]


async def few_messages(prompts, completions, completion_ids, environments, trainer_state, log_metric, **kwargs):
    log_metric("step", trainer_state.global_step)
    assert all(each.ship in prompt[-1]["content"] for each, prompt in zip(environments, prompts, strict=True))
    return [-len(messages) / 10 - len(ids) / 1000 for messages, ids in zip(completions, completion_ids, strict=True)]
