"""A run's report is written as one HTML file, and as Markdown for Prefect."""

import json
import statistics
from collections.abc import Mapping
from typing import Any

from tasks.release.catalogue import StoredRun
from tasks.release.run_result import RunResult
from tasks.release.standing import standing_of
from tasks.reporting import markdown
from tasks.reporting.answers import changed_answers, held_out_answers, sample_blocks, sampled_answers
from tasks.reporting.audit_report import IMAGE_HEADER, image_rows, thumbnails, yield_rows
from tasks.reporting.charts import chart, held_out_line, training_line
from tasks.reporting.cost import cost_in_words
from tasks.reporting.outcome import change_of
from tasks.reporting.page import Section, gate_section, model_places, rejection, render, with_rows
from tasks.reporting.score_tables import TextTable, answer_table, score_table, scores_heading, verdict_table
from tasks.reporting.warnings import warn
from tpu_engine.data.audit.records import audit_sides, scored_rows_label, scores_training_data
from tpu_engine.methods.registry import method_of, training_figure
from tpu_engine.storage import runs, store

DATA_COUNTS = ("rows_read", "rows_used", "truncated", "duplicates", "tokens", "supervised_tokens", "packed_rows")
DROPPED_SHOWN = 20
SPEED_FORMATS = {"seconds": ".3g", "tokens_per_second": ",.0f", "mfu": ".1%", "peak_memory_gib": ".3g"}
# Each of these is drawn after the main score, if the training steps log it.
CHART_TITLES = {"accuracy": "Accuracy", "truncated": "Share of answers cut off", "learning_rate": "Learning rate"}


class Report:
    def __init__(self, run: StoredRun, result: RunResult) -> None:
        self.run = run
        self.result = result
        self.recipe = run.recipe()
        self.change = change_of(self.recipe, result["eval"], scores_training_data(result["data"]))
        self.rows = runs.read_metrics(run.directory)
        self.standing = standing_of(run, result)
        self.places = model_places(result)
        self.cost = cost_in_words(result)
        self.rejection = rejection(result)
        self.charts = self._charts()
        self.sections = self._sections()

    def html(self) -> str:
        train = self.result["data"]["train"]
        assert train
        sample = sample_blocks(train["samples"][0])
        return render("run_report.html", **vars(self), sample=sample, thumbnails=thumbnails(self.result["data"]))

    def save(self) -> None:
        """Write report.html, and again if another command has promoted a run meanwhile."""
        while True:
            store.write_bytes(store.join(self.run.directory, "report.html"), self.html().encode())
            standing = standing_of(self.run, self.result)
            if standing == self.standing:
                return
            self.standing = standing

    def markdown(self) -> str:
        parts = [f"# {markdown.text(self.run.id)}: {self.result['status']}"]
        parts.append(f"**{markdown.text(self.change.sentence)}**")
        parts += [markdown.text(sentence) for sentence in (self.standing.history, self.rejection) if sentence]
        parts += [f"{label}: {markdown.text(place)}" for label, place in self.places.items()]
        if self.cost:
            parts.append(f"Cost: {markdown.text(self.cost)}")
        parts += [f"**Warning:** {markdown.text(sentence)}" for sentence in self.result["warnings"]]
        parts += [f"![{name}]({uri})" for name, uri in self.charts.items()]
        parts += [section.markdown() for section in self.sections]
        return "\n\n".join(parts)

    def _charts(self) -> dict[str, str]:
        evaluated = scored_rows_label(self.result["data"])
        figure = training_figure(self.recipe, self.rows[0] if self.rows else {})
        titles = {figure: figure.replace("_", " ").capitalize()} | CHART_TITLES
        charts = {}
        for name, title in titles.items():
            lines = {"train": training_line(name, self.rows), evaluated: held_out_line(name, self.rows)}
            if lines["train"]:
                charts[name] = chart(title, lines)
        return charts

    def _sections(self) -> list[Section]:
        sections = [
            gate_section(self.result),
            Section(scores_heading(self.result["data"]), score_table(self.result["eval"])),
            Section("The judge's verdicts", verdict_table(self.result["eval"])),
            *changed_answers(self.recipe, self.result),
            held_out_answers(self.result),
            Section("Answers to the recipe's prompts", answer_table(self.result["eval"])),
            *sampled_answers(self.run.directory, self.rows),
            Section("Generated data", TextTable(["", ""], yield_rows(self.result["data"])), stacks=False),
            Section("Data", self._data(), stacks=False),
            Section("Images", TextTable(IMAGE_HEADER, image_rows(self.result["data"])), stacks=False),
            Section("Dropped rows", self._dropped()),
            Section("Settings that were chosen", self._chosen()),
            Section("Throughput", self._throughput(), stacks=False),
            Section("Lineage", self._lineage(), stacks=False),
        ]
        return with_rows(sections)

    def _chosen(self) -> TextTable:
        rows = [[each["key"], json.dumps(each["value"]), each["reason"]] for each in self.result.get("chosen", [])]
        return TextTable(["key", "value", "why"], rows)

    def _data(self) -> TextTable:
        sides: Mapping[str, Mapping[str, Any]] = audit_sides(self.result["data"])
        rows = [[key.replace("_", " "), *(f"{audit[key]:,}" for audit in sides.values())] for key in DATA_COUNTS]
        for reason in dict.fromkeys(reason for audit in sides.values() for reason in audit["dropped"]):
            rows.append([f"dropped: {reason}", *(f"{audit['dropped'].get(reason, 0):,}" for audit in sides.values())])
        return TextTable(["", *sides], rows)

    def _dropped(self) -> TextTable:
        dropped = [row for audit in audit_sides(self.result["data"]).values() for row in audit["dropped_rows"]]
        rows = [[row["file"], str(row["line"]), row["detail"]] for row in dropped[:DROPPED_SHOWN]]
        if len(dropped) > DROPPED_SHOWN:
            rows.append(["", "", "`podtune data --json` lists more."])
        return TextTable(["file", "line", "cause"], rows)

    def _throughput(self) -> TextTable:
        rows = []
        for name, format_spec in SPEED_FORMATS.items():
            values = [row[name] for row in self.rows if row[name] is not None]
            if values:
                rows.append([name.replace("_", " "), f"{statistics.median(values):{format_spec}}"])
        return TextTable(["median step", ""], rows)

    def _lineage(self) -> TextTable:
        recipe = self.recipe
        method = method_of(recipe)
        lineage = self.run.lineage()
        export = self.result["export"]
        rows = [["model", _at(recipe.model.source, recipe.model.revision)]]
        rows += [[other.role, _at(other.source, other.revision)] for other in method.other_models(recipe)]
        rows += [["reward", grader] for grader in method.graders(recipe)]
        rows += [["data", _at(entry.source, entry.revision)] for entry in recipe.data.train]
        for settings in recipe.data.generations.values():
            rows.append(["answers by", _at(settings.model or recipe.model.source, settings.url or settings.revision)])
        rows += [
            ["method", recipe.method + (f", LoRA of rank {recipe.model.lora.rank}" if recipe.model.lora else "")],
            ["export", f"step {self.result['train']['final_step']}, {export['dtype']}. {export.get('note', '')}"],
            ["started", f"{lineage.created}, podtune {lineage.podtune}"],
        ]
        if "publish" in self.result:
            rows.append(["published", _at(self.result["publish"]["url"], self.result["publish"]["commit"])])
        return TextTable(["made from", ""], rows)


def rewrite_report(run: StoredRun) -> None:
    """Write a finished run's report.html again, since its standing has changed. A failure is only a warning."""
    try:
        if store.exists(store.join(run.directory, "report.html")):
            Report(run, run.result()).save()
    except Exception as error:
        warn(f"The report of {run.id} may be wrong about the champion, since it could not be written again: {error}")


def _at(source: str, revision: str | None) -> str:
    return f"{source} at {revision}" if revision else source
