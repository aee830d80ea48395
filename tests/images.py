"""Tiny models that take images, with their tokenizers and processors, and conversations about noise."""

import json

import numpy as np
from PIL import Image
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests import tiny
from tests.tpu_engine.models import cases
from tpu_engine.data.images.processor import ImageLimit
from tpu_engine.data.images.references import load_image
from tpu_engine.models.families import for_images, tensor_table
from tpu_engine.models.spec.config import image_reader, with_defaults

# Each has the tokens before, of and after an image, what its template writes, and its processor's settings.
QWEN = (
    ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"],
    "<|vision_start|><|image_pad|><|vision_end|>",
    {"patch_size": 4, "min_pixels": 64, "max_pixels": 4096},
)
OTHERS = {
    "gemma3": (
        ["<start_of_image>", "<image_soft_token>", "<end_of_image>"],
        "<start_of_image>",
        {"size": {"height": 16, "width": 16}},
    ),
    "gemma4": (["<|image>", "<|image|>", "<image|>"], "<|image|>", {"patch_size": 2, "max_soft_tokens": 70}),
    "mistral3": (["[IMG_BREAK]", "[IMG]", "[IMG_END]"], "[IMG]", {"patch_size": 2, "size": {"longest_edge": 24}}),
}
TWO_WAY = cases.GEMMA4_LARGE | {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
# A narrow input for each layer is all near zero for some of so many tokens, and its norm then magnifies rounding.
FOUR_LAYERS = {key: cases.GEMMA4[key] for key in ("num_hidden_layers", "layer_types")}
WIDE_INPUTS = cases.COMMON | cases.GEMMA4_SMALL | FOUR_LAYERS | {"hidden_size_per_layer_input": 16}
CONFIGS = {
    **{
        name: cases.FAMILIES[name] for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen4", "gemma3", "mistral3")
    },
    "gemma4": cases.FAMILIES["gemma4"] | {"text_config": WIDE_INPUTS},
    **{name: cases.shallow(name) for name in ("qwen3_5", "qwen3_5_moe")},
    "gemma4 two-way": cases.FAMILIES["gemma4"] | cases.beside(TWO_WAY, cases.GEMMA4_TOWER | {"standardize": True}),
}
# Neither of the first two is a whole number of Qwen2.5-VL's windows, and the second is resized.
SIZES = {"wide.png": (24, 40), "tall.png": (43, 17), "small.png": (8, 8)}


def draw(path, size, seed=0):
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).save(path)


def question(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image", **part} for part in parts]
    return [{"role": "user", "content": content}]


def chat(*parts, answer="ok"):
    return [*question(*parts), {"role": "assistant", "content": answer}]


def conversations(folder):
    """They have two images, one, none, and two with no text."""
    wide, tall, small = ({"image": str(folder / name)} for name in SIZES)
    return [chat("a", wide, "b", tall, "?", answer="two"), chat(small, "what"), chat("text"), chat(tall, small)]


def write_side_files(folder, model_type):
    tokens, placeholder, settings = OTHERS.get(model_type, QWEN)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    parts = "{% for part in m.content %}{{ part.text or '" + placeholder + "' }}{% endfor %}"
    content = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("{{ m.content }}", content))
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))


def write_model(folder, config, seed=0):
    """A random checkpoint, made without PyTorch."""
    tiny.write_tokenizer(folder)
    write_side_files(folder, config["model_type"])
    (folder / "config.json").write_text(json.dumps(config))
    whole = for_images(with_defaults(config, "a test"))
    _, weights = cases.random_model(config, has_images=True, seed=seed)
    save_file(
        {name: np.array(weights[x.weight][x.at]) for name, x in tensor_table(whole).items()},
        folder / "model.safetensors",
    )
    return folder


def write_project(folder, name="qwen3_5", reference=None, **sections):
    """A recipe that trains on `conversations`, for a checkpoint that transformers or `write_model` saved."""
    sections["data"] = {"max_length": 512, "eval": [], **sections.get("data", {})}
    config = CONFIGS[name]
    recipe = cases.write_project(folder, config, reference, **sections)
    if reference:
        write_side_files(folder / "model", config["model_type"])
    else:
        write_model(folder / "model", config)
    for file, size in SIZES.items():
        draw(folder / file, size)
    tiny.write_rows(folder / "train.jsonl", [{"messages": messages} for messages in conversations(folder)])
    return recipe


def processor_of(folder):
    return image_reader(folder, ImageLimit(256)).processor


def reader_of(folder):
    """A function from an image's path to its patches."""
    reader = image_reader(folder, ImageLimit(256))
    return lambda path: reader.read(load_image(str(path)))
