"""Some checkpoints hold a text model beside towers for images or sound."""

from dataclasses import replace

from tpu_engine.models.families.definition import Family, Modules, Vision
from tpu_engine.models.spec.architecture import Architecture
from tpu_engine.models.spec.config_values import Config

LOADED = "model.language_model."
"""transformers keeps the text model's layers under this prefix."""
TOWERS = r"^(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\."


def text_config(config: Config) -> Config:
    """Return the text model's config. The outer config decides whether the head is tied."""
    return config["text_config"] | {"tie_word_embeddings": config.get("tie_word_embeddings", False)}


def without_towers(loaded: str) -> str:
    """Return the name that a module or a tensor of the text model has when transformers loads that model alone."""
    return loaded.replace(LOADED, "model.")


def under(prefix: str, modules: Modules) -> Modules:
    """Return a text model's modules, with `prefix` in place of `model.`."""
    moved = dict(modules)
    for ours, theirs in modules.items():
        if theirs.startswith("model."):
            moved[ours] = prefix + theirs.removeprefix("model.")
    return moved


def with_towers(text: Family, classes: str, vision: Vision | None = None) -> Family:
    """Return the family of checkpoints whose `text_config` is of the family `text`."""
    assert isinstance(text.modules, dict)

    def architecture(config: Config) -> Architecture:
        return text.architecture(text_config(config))

    return replace(
        text,
        architecture=architecture,
        classes=classes,
        modules=under(LOADED, text.modules),
        renamed={},
        carried=(TOWERS, *text.carried),
        vision=vision,
    )


def like_llava(text: Family, classes: str, vision: Vision) -> Family:
    """Do as `with_towers` does, for checkpoints that hold the text model and its head under `language_model.`."""
    assert isinstance(text.modules, dict)
    modules = under("language_model.model.", text.modules) | {"head": "language_model.lm_head"}
    renamed = {"language_model.model.": LOADED, "language_model.lm_head": "lm_head"}
    return replace(with_towers(text, classes, vision), modules=modules, renamed=renamed)
