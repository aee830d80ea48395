"""A report is made of sections, which are written as one HTML file and as Markdown for Prefect."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jinja2

from tasks.release.run_result import RunResult
from tasks.reporting import markdown
from tasks.reporting.score_tables import TextTable


@dataclass(frozen=True)
class Section:
    title: str
    table: TextTable
    note: str = ""  # This stands between the title and the table.
    stacks: bool = True  # If true, a narrow screen shows a row's cells one below another, each with its heading.
    links: Mapping[str, str] = field(default_factory=dict)  # In HTML, a cell with such a text links to that address.

    def markdown(self) -> str:
        return "\n\n".join(filter(None, [f"## {self.title}", markdown.text(self.note), markdown.table(*self.table)]))


def render(template: str, **values: Any) -> str:
    """Render one of the HTML files in `templates/`."""
    environment = jinja2.Environment(loader=jinja2.PackageLoader("tasks.reporting"), autoescape=True)
    return environment.get_template(template).render(values)


def with_rows(sections: list[Section]) -> list[Section]:
    return [section for section in sections if section.table.rows]


def model_places(result: RunResult) -> dict[str, str]:
    """Say where a run's model is, under a label for each place."""
    places = {
        "Model": result.get("model_dir"),
        "Adapter": result.get("adapter_dir"),
        "Published": result["publish"]["url"] if "publish" in result else None,
    }
    return {label: place for label, place in places.items() if place}


def rejection(result: RunResult) -> str | None:
    """Give the gate's reason as a sentence, if the run was rejected."""
    return f"Rejected by the gate: {result['gate']['reason']}." if result["status"] == "rejected" else None


def gate_section(result: RunResult) -> Section:
    checks = result["gate"]["checks"] if "gate" in result else []
    rows = [["passed" if check["passed"] else "failed", check["text"]] for check in checks]
    return Section("Gate", TextTable(["verdict", "check"], rows), stacks=False)
