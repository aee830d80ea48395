"""These parts of a run's report show text: what the model answered, and what it was trained on."""

from collections.abc import Iterator
from typing import NamedTuple

from tasks.release.run_result import RunResult
from tasks.reporting.page import Section
from tasks.reporting.score_tables import TextTable
from tpu_engine.data.audit.records import DecodedSample, SamplePart, answer_label, scores_training_data, shortened
from tpu_engine.evaluation.changed_answers import Changes, as_opponent, changes_between
from tpu_engine.protocol.stages.evaluate import ShownAnswer
from tpu_engine.recipe import Recipe
from tpu_engine.storage import rollouts, store
from tpu_engine.storage.answers import FOLDER, read_answers
from tpu_engine.storage.rollouts import Episode
from tpu_engine.storage.runs import MetricsRow

EPISODES_SHOWN = 6
CUT_MARK = "[cut off]"


def held_out_answers(result: RunResult) -> Section:
    """Put the base's and the tuned model's answers beside each held-out prompt, and beside the row's own answer."""
    by_model: dict[str, list[ShownAnswer]] = {
        name: scores["shown_answers"] for name, scores in result["eval"].items() if "shown_answers" in scores
    }
    asked = next(iter(by_model.values()), [])
    columns = {"prompt": [each["prompt"] for each in asked]}
    for name, answers in by_model.items():
        columns[name] = [_with_cut_mark(each["answer"], each["is_cut"]) for each in answers]
    if any(each["reference"] for each in asked):
        columns["in the data"] = [each["reference"] for each in asked]
    rows = [list(cells) for cells in zip(*columns.values(), strict=True)]
    title = "Answers to training rows" if scores_training_data(result["data"]) else "Held-out answers"
    return Section(f"{title}, before and after", TextTable(list(columns), rows))


def changed_answers(recipe: Recipe, result: RunResult) -> Iterator[Section]:
    """Show the held-out rows whose scores the training changed the most, for the better and for the worse."""
    if not (result["eval"] and result["model_dir"]):
        return
    folder = result["model_dir"].rpartition("/")[0]
    base = as_opponent(read_answers(folder, "base"))
    for title, found in change_tables(changes_between(recipe, base, read_answers(folder, "tuned")), ["base", "tuned"]):
        yield Section(title, found, f"All the answers are in {store.join(folder, FOLDER)}.")


def change_tables(changes: Changes, models: list[str]) -> Iterator[tuple[str, TextTable]]:
    """Tabulate two models' answers side by side, under a title for each direction."""
    for direction, changed in (("better", changes["better"]), ("worse", changes["worse"])):
        rows = []
        for row in changed["rows"]:
            prompt = row["prompt"] if isinstance(row["prompt"], str) else rollouts.transcript(row["prompt"])
            texts = [_with_cut_mark(shortened(x), cut) for x, cut in zip(row["answers"], row["are_cut"], strict=True)]
            moved = "{} {:.3g} to {:.3g}".format(row["score"], *row["values"])
            rows.append([shortened(prompt), *texts, shortened(row["reference"] or ""), moved])
        shown = f"{len(rows)} of " if len(rows) < changed["count"] else ""
        title = f"Rows that got {direction} ({shown}{changed['count']:,})"
        if rows:
            yield title, TextTable(["prompt", *models, "in the data", "score"], rows)


def sampled_answers(run_dir: str, metrics: list[MetricsRow]) -> Iterator[Section]:
    """Show one prompt's rewarded answers at the first logged step, and another's at the last."""
    by_step = {row["step"]: row for row in metrics}
    steps = [step for step in rollouts.logged_steps(run_dir) if step <= max(by_step, default=0)]
    for step in sorted({*steps[:1], *steps[-1:]}):
        episodes = [each for each in rollouts.read_episodes(run_dir, step) if each["reward"] is not None]
        if not episodes:
            continue
        group = _most_telling_group(episodes)
        note = f"Prompt: {shortened(_last_question(group[0]))}"
        if (share := by_step.get(step, {}).get("truncated")) is not None:
            note = f"{share:.0%} of this step's answers were cut off at their length limit.\n{note}"
        asked = _last_question(group[0])
        rows = [[f"{episode['reward']:.4g}", _answer_text(episode, asked)] for episode in _best_and_worst(group)]
        yield Section(f"Sampled answers at step {step}", TextTable(["reward", "answer"], rows), note, stacks=False)


def _most_telling_group(episodes: list[Episode]) -> list[Episode]:
    """Return the group whose rewards lie furthest apart."""
    groups: dict[int, list[Episode]] = {}
    for episode in episodes:
        groups.setdefault(episode["group"], []).append(episode)

    def spread(group: list[Episode]) -> float:
        rewards = [episode["reward"] or 0 for episode in group]
        return max(rewards) - min(rewards)

    return max(groups.values(), key=spread)


def _best_and_worst(group: list[Episode]) -> list[Episode]:
    ranked = sorted(group, key=lambda episode: -(episode["reward"] or 0))
    half = EPISODES_SHOWN // 2
    return ranked if len(ranked) <= EPISODES_SHOWN else ranked[:half] + ranked[-half:]


def _last_question(episode: Episode) -> str:
    asked = [message["content"] for message in episode["messages"] if message["role"] == "user"]
    return asked[-1] if asked else ""


def _answer_text(episode: Episode, asked: str) -> str:
    """Write out what followed the question. An episode with calls, or with another question, is a conversation."""
    messages = episode["messages"]
    question = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=0)
    turns = messages[question + 1 :] if _last_question(episode) == asked else messages[question:]
    message = messages[-1]
    if len(turns) > 1 or "tool_calls" in message:
        return _with_cut_mark(rollouts.transcript(turns, shortened), episode["finish_reason"] == "length")
    text = shortened(message["content"])
    if reasoning := message.get("reasoning_content"):
        text = f"[reasoning] {shortened(reasoning)}\n[answer] {text}"
    return _with_cut_mark(text, episode["finish_reason"] == "length")


def _with_cut_mark(text: str, is_cut: bool) -> str:
    return f"{text} {CUT_MARK}" if is_cut else text


class SampleBlock(NamedTuple):
    label: str | None
    parts: list[SamplePart]


def sample_blocks(sample: DecodedSample) -> list[SampleBlock]:
    """Divide a training example into its prompt and each of its answers. One with a single answer stays whole."""
    branches: dict[int, list[SamplePart]] = {}
    for part in sample["parts"]:
        branches.setdefault(part["branch"], []).append(part)
    prompt = branches.pop(0, [])
    if not branches:
        return [SampleBlock(answer_label(sample, 0), prompt)]
    leads = [parts[0] for parts in branches.values()]
    if len({lead["text"] for lead in leads}) == 1 and not any(lead["supervised"] for lead in leads):
        # Each answer is stored behind its own copy of the prompt's last token.
        prompt.append(leads[0])
        branches = {branch: parts[1:] for branch, parts in branches.items()}
    answers = [SampleBlock(answer_label(sample, branch), parts) for branch, parts in branches.items()]
    return [SampleBlock("prompt", prompt), *answers]
