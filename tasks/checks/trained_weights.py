"""What a LoRA run trains must suit its adapter, its new tokens and its end of turn."""

from tpu_engine.data.chat.tokenizer import load_tokenizer, stop_ids
from tpu_engine.data.rows import Rows
from tpu_engine.errors import BadInput
from tpu_engine.methods.registry import method_of
from tpu_engine.models.families import Config, architecture, module_names
from tpu_engine.models.spec import lora
from tpu_engine.models.spec.config import read_config
from tpu_engine.protocol.stages.train import TrainJob
from tpu_engine.recipe import Recipe
from tpu_engine.storage.model_files import PinnedModel
from tpu_engine.weights.convert.head_rows import count_alike
from tpu_engine.weights.convert.hf_checkpoint import peek

BOTH_TABLES = "`model.lora.also_train: [embed_tokens, lm_head]`"
ROWS_SEEN = 16  # So many rows are read to tell which stop tokens the data has.


def check_lora(recipe: Recipe, model: PinnedModel, config: Config) -> None:
    settings = recipe.model.lora
    if settings is None:
        return
    trained = lora.adapter_specs(config, settings, recipe.model.vision == "trained").keys()
    tables = {"embed.weight"}
    if not method_of(recipe).trains_classifier:
        tables.add(f"{architecture(config).head}.weight")
    if model.new_tokens and not tables <= trained:
        raise BadInput(f"model.add_tokens: new tokens all start alike, and LoRA leaves them so; set {BOTH_TABLES}")
    if model.new_tokens and architecture(config).per_layer and "per_layer.embed.weight" not in trained:
        raise BadInput(
            "model.add_tokens: an adapter must hold the new tokens' rows for each layer too; add "
            "embed_tokens_per_layer to model.lora.also_train, or use tokens that the model has"
        )
    if model.adapter:
        stored = peek(model).keys()
        for name in sorted(filter(lora.is_factor, stored ^ trained)):
            module = module_names(config)[name.rpartition(".")[0]].replace("{}", "*")
            verdict = "adapts" if name in stored else "does not adapt"
            raise BadInput(
                f"model.lora.targets: the adapter {model.adapter.files.source} {verdict} {module}, unlike this recipe. "
                "Leave out model.lora to merge it in"
            )


def check_stop_is_learnable(job: TrainJob, model: PinnedModel) -> None:
    """Refuse a train job that is still to do, and whose model would never end its answers."""
    if job.train_data is None or job.finished() is not None:
        return
    if problem := unlearnable_stop(job.recipe, model, Rows(job.train_data)):
        raise BadInput(problem)


def unlearnable_stop(recipe: Recipe, model: PinnedModel, rows: Rows) -> str | None:
    """Return the problem and its remedy, if a frozen head cannot tell the end of a turn from tokens never trained."""
    settings = recipe.model.lora
    if settings is None or method_of(recipe).trains_classifier or not model.has_safetensors():
        return None
    config = read_config(model.uri("config.json"))
    if architecture(config).head in lora.also_trained(config, settings):
        return None
    tokenizer = load_tokenizer(model.side_folder(), recipe.data)
    seen = rows.take(range(min(len(rows), ROWS_SEEN)), rows.width)
    for token in stop_ids(tokenizer):
        if token in seen["ids"][seen["segments"] > 0] and (alike := count_alike(model, token)) > 1:
            return (
                "model.lora: the model cannot learn to stop. Its frozen head has the same row for "
                f"{tokenizer.decode([token])} as for {alike - 1} other token(s), so it can give it a probability of "
                f"at most 1/{alike}. Set {BOTH_TABLES}"
            )
    return None
