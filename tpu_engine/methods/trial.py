"""A recipe's tools, environment and graders are tried here on one row, with no model and no JAX.

No tool is called, since made-up arguments could do harm. `python -m tpu_engine.methods.trial` reads a `Trial` from its
input, and prints what is wrong.
"""

import contextlib
import sys
from pathlib import Path

from pydantic import BaseModel

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.chat.tokenizer import recipe_tokenizer
from tpu_engine.data.images.processor import ImageLimit
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput, PodtuneError
from tpu_engine.generation.episodes.prompts import first_prompt
from tpu_engine.generation.episodes.toolbox import Toolbox
from tpu_engine.generation.episodes.trajectory import Trajectory
from tpu_engine.generation.sequences import Completion
from tpu_engine.generation.synthetic.grading import Filters
from tpu_engine.generation.synthetic.rows import Question
from tpu_engine.generation.user_calls import start
from tpu_engine.methods.registry import agent_of, method_of
from tpu_engine.methods.user_imports import load_sampling_code
from tpu_engine.models.spec.config import image_reader
from tpu_engine.recipe import Recipe
from tpu_engine.storage.json_lines import read_lines

ANSWER = "I do not know."  # The rewards get this if the row has no answer of its own.
# These failures may come of the machine that tries the code: it may lack a library, a file or a network.
OF_THE_MACHINE = (ImportError, OSError)
EXIT_OF_THE_MACHINE = 4


class Trial(BaseModel):
    recipe: Recipe
    code: dict[str, str]
    tokenizer_folder: str = ""
    rows: str  # These are the prepared rows or, with `filters`, a generating source's questions.
    filters: list[str] = []


def try_out(recipe: Recipe, chat: ChatFormat, rows: Rows) -> None:
    """Start a group of episodes on the longest row, end each with the row's own answer, and reward them."""
    loaded = load_sampling_code(recipe)
    index = int(rows.lengths.argmax())
    note = rows.note(index)
    episodes = [Trajectory(note, note["prompt"], rows.prompt(index)) for _ in range(2)]
    agent = agent_of(recipe)
    toolbox = Toolbox(agent, loaded, recipe.compute.secrets) if agent else None
    for episode in episodes:
        if toolbox:
            episode.session, prompt = start(toolbox.open(note)).result()
            episode.prompt = prompt
            episode.prompt_ids = first_prompt(chat, prompt, episode.session.schemas, episode.prompt_ids)
        ids = chat.tokenizer.encode(note["answer"] or ANSWER, add_special_tokens=False) + list(chat.stop_ids[:1])
        episode.add_turn(Completion(ids, [0.0] * len(ids)), chat.read(episode.prompt_ids, ids, raw=True))
    method_of(recipe).try_rewards(recipe, loaded, episodes)


def try_filters(recipe: Recipe, names: list[str], questions: str) -> None:
    """Grade the first question's own answer."""
    question: Question = next(read_lines(questions))
    answer = question["note"]["answer"] or ANSWER
    Filters(names, recipe).grade([(question, [Reply(answer, full_text=answer, completion=answer)])])


def main() -> int:
    trial = Trial.model_validate_json(sys.stdin.read())
    recipe = trial.recipe.with_code(trial.code)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            if trial.filters:
                try_filters(recipe, trial.filters, trial.rows)
            else:
                images = image_reader(trial.tokenizer_folder, ImageLimit.of(recipe.data))
                chat = ChatFormat(recipe_tokenizer(Path(trial.tokenizer_folder), recipe), recipe.data, images)
                try_out(recipe, chat, Rows(trial.rows))
    except PodtuneError as error:
        print(error)
        return EXIT_OF_THE_MACHINE if isinstance(error.__cause__, OF_THE_MACHINE) else BadInput.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
