"""What a report says, as one HTML file and as Markdown for Prefect."""

import statistics
from importlib import resources
from typing import Any

import jinja2

from tasks.release.catalogue import StoredRun
from tasks.release.verdict import main_score, numbers
from tasks.reporting import markdown
from tasks.reporting.charts import chart
from tpu_engine.storage import runs

Table = tuple[list[str], list[list[str]]]
"""A header and its rows."""


def score_table(scores: dict[str, dict[str, Any]]) -> Table:
    """A column for each model and each comparison, with 95% intervals."""

    def cell(form: str, difference: float | None = None, interval: list[float] | None = None) -> str:
        shown = "" if difference is None else f"{difference:{form}}"
        return f"{shown} ({interval[0]:{form}} to {interval[1]:{form}})" if interval else shown

    versus = scores.get("tuned", {}).get("versus", {})
    rows = [
        [
            name,
            *(cell(".4g", found.get(name), found["intervals"].get(name)) for found in scores.values()),
            *(cell("+.3g", **pairs.get(name, {})) for pairs in versus.values()),
        ]
        for name in numbers(scores.get("base", {}))
    ]
    return ["score", *scores, *(f"tuned - {other}" for other in versus)], rows


def answer_table(scores: dict[str, dict[str, Any]]) -> Table:
    prompts = scores.get("base", {}).get("answers", ())
    return ["prompt", *scores], [
        [prompt, *(found["answers"][prompt] for found in scores.values())] for prompt in prompts
    ]


class Report:
    def __init__(self, run: StoredRun, result: dict[str, Any]) -> None:
        self.run, self.result, self.recipe, self.rows = run, result, run.recipe(), runs.read_metrics(run.directory)
        checks = [["passed" if c["passed"] else "failed", c["text"]] for c in result.get("gate", {}).get("checks", ())]
        tables = {
            "Gate": (["verdict", "check"], checks),
            "Held-out scores, with 95% intervals": score_table(result["eval"]),
            "Answers": answer_table(result["eval"]),
            "Data": self._data(),
            "Throughput": (["median step", ""], self._throughput()),
            "Lineage": (["made from", ""], self._lineage()),
        }
        self.tables = {title: table for title, table in tables.items() if table[1]}

    def charts(self) -> dict[str, str]:
        def line(name: str, rows: list[dict[str, Any]]) -> list[tuple[float, float]]:
            return [(row["step"], row[name]) for row in rows if name in row]

        main, held_out = (
            main_score(self.recipe),
            [{"step": row["step"], **row["eval"]} for row in self.rows if "eval" in row],
        )
        names = [main, *["accuracy"] * ("accuracy" in self.rows[0]), "learning_rate"] if self.rows else []
        lines = {name: {"train": line(name, self.rows), "held out": line(name, held_out)} for name in names}
        return {name: chart(name.replace("_", " ").capitalize(), each) for name, each in lines.items()}

    def html(self) -> str:
        template = (resources.files("tasks.reporting") / "run_report.html").read_text()
        return jinja2.Environment(autoescape=True).from_string(template).render(vars(self), charts=self.charts())

    def markdown(self) -> str:
        parts = [f"# {markdown.text(self.run.id)}: {self.result['status']}"]
        parts += [f"**Warning:** {markdown.text(sentence)}" for sentence in self.result["warnings"]]
        parts += [f"![{name}]({uri})" for name, uri in self.charts().items()]
        return "\n\n".join(parts + [f"## {title}\n\n{markdown.table(*table)}" for title, table in self.tables.items()])

    def _data(self) -> Table:
        keys = ("rows_read", "rows_used", "truncated", "duplicates", "tokens", "supervised_tokens", "packed_rows")
        rows = [
            [
                side,
                *(f"{audit[key]:,}" for key in keys),
                ", ".join(f"{n:,} {why}" for why, n in audit["dropped"].items()),
            ]
            for side in ("train", "eval")
            if (audit := self.result["data"][side])
        ]
        return ["", *(key.replace("_", " ") for key in keys), "dropped"], rows

    def _throughput(self) -> list[list[str]]:
        forms = {"seconds": ".3g", "tokens_per_second": ",.0f", "mfu": ".1%", "peak_memory_gib": ".3g"}
        found = {name: [row[name] for row in self.rows if row[name] is not None] for name in forms}
        return [[name.replace("_", " "), f"{statistics.median(x):{forms[name]}}"] for name, x in found.items() if x]

    def _lineage(self) -> list[list[str]]:
        recipe, lineage, export = self.recipe, self.run.lineage(), self.result.get("export", {})
        pinned: list[tuple[str, Any, str | None]] = [("model", recipe.model.source, recipe.model.revision)]
        pinned += [("reference", recipe.dpo.reference, recipe.dpo.reference_revision)] * bool(
            recipe.method == "dpo" and recipe.dpo.reference
        )
        pinned += [
            ("reward", r.builtin or r.function or r.model or "", r.revision)
            for r in recipe.grpo.rewards
            if recipe.method == "grpo"
        ]
        pinned += [("data", entry.source, entry.revision) for entry in recipe.data.train]
        return [
            *([kind, f"{source} at {revision}" if revision else str(source)] for kind, source, revision in pinned),
            ["method", recipe.method + (f", LoRA of rank {recipe.model.lora.rank}" if recipe.model.lora else "")],
            ["export", f"step {self.result['train']['final_step']}, {export.get('dtype')}. {export.get('note', '')}"],
            ["started", f"{lineage.created}, podtune {lineage.podtune}"],
            *(
                [["published", "{url} at {commit}".format(**self.result["publish"])]]
                if "publish" in self.result
                else []
            ),
        ]
