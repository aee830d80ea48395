"""The model card, made from a run. It holds no data rows and no paths: a card may become public."""

from pathlib import PurePosixPath
from typing import Any

import yaml
from huggingface_hub import EvalResult, ModelCardData

from tasks.release.verdict import numbers
from tasks.reporting.markdown import fenced, table, text
from tasks.reporting.run_report import score_table
from tpu_engine.recipe import Recipe
from tpu_engine.storage.model_files import is_hub_id


def model_card(recipe: Recipe, result: dict[str, Any]) -> str:
    assert recipe.publish
    base, data = recipe.model, result["data"]["train"]
    sources = [entry.source for entry in recipe.data.train]
    task = "text-classification" if recipe.method == "reward" else "text-generation"
    tuned, rows = numbers(result["eval"].get("tuned", {})), _public((recipe.data.eval or recipe.data.train)[0].source)
    sets = {name: name.partition("/")[0] if "/" in name else rows for name in tuned}
    scores = [EvalResult(task, sets[name], sets[name], name.rpartition("/")[2], x) for name, x in tuned.items()]
    metadata = ModelCardData(
        model_name=recipe.publish.repo.rpartition("/")[2],
        eval_results=scores or None,
        library_name="transformers",
        pipeline_tag=task,
        license=recipe.publish.license,
        base_model=base.source if is_hub_id(base.source) else None,
        datasets=[source for source in sources if is_hub_id(source)] or None,
        tags=["podtune", recipe.method],
    )
    settings = recipe.model_dump(mode="json", include={"method": True, "seed": True, "model": {"lora"}, "train": True})
    parts = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {text(recipe.name)}",
        f"{text(_public(base.source))}{f' at {base.revision}' * bool(base.revision)}, fine-tuned with podtune for "
        f"{result['train']['steps']:,} steps on {data['rows_used']:,} rows ({data['supervised_tokens']:,} supervised "
        f"tokens) of {', '.join(text(_public(source)) for source in sources)}.",
        f"The weights are {result['export']['dtype']}. They were read back and compared with the trainer's."
        + " The LoRA update is merged in, and is also in `adapter/` for PEFT." * bool(base.lora),
        *(["## Held-out scores, with 95% intervals", table(*score_table(result["eval"]))] if tuned else []),
        "## Settings",
        fenced(yaml.safe_dump(settings, sort_keys=False), "yaml"),
    ]
    return "\n\n".join(parts) + "\n"


def _public(source: str) -> str:
    return source if is_hub_id(source) else PurePosixPath(source).name
