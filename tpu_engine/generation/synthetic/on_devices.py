"""The sampling engine answers a stream of prompts here, in memory that does not grow with their number."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import jax

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.reply_reader import Reply
from tpu_engine.data.images.patches import images_of
from tpu_engine.data.images.processor import ImageLimit, ImageReader
from tpu_engine.data.images.references import load_embedded
from tpu_engine.generation.sampler import Shape, engine_for, in_order, sequences_of
from tpu_engine.generation.sequences import Sampling, TokenSequence
from tpu_engine.generation.synthetic import samples
from tpu_engine.generation.synthetic.samples import NumberedPrompt
from tpu_engine.generation.weights import DecodingModel
from tpu_engine.hardware.agreement import from_all_hosts
from tpu_engine.protocol.progress import Progress
from tpu_engine.protocol.stages.generate import Draws, PromptFile


def sampling_of(draws: Draws, stop_ids: tuple[int, ...]) -> Sampling:
    return Sampling(draws.max_new_tokens, stop_ids, draws.temperature, draws.top_k, draws.top_p)


def shape_for(answers_at_once: int, draws: Draws, count: int, longest: int) -> Shape:
    """Return the shape for so many prompts, of which the longest has so many tokens."""
    return Shape(min(answers_at_once, count * draws.samples), longest)


def replies_to(
    model: DecodingModel, chat: ChatFormat, prompts: Iterable[NumberedPrompt], draws: Draws, shape: Shape
) -> Iterator[list[Reply]]:
    """Yield each prompt's replies, in order."""
    sampling = sampling_of(draws, chat.stop_ids)
    key = jax.random.key(draws.seed)
    to_ask, to_read = itertools.tee(prompts)

    @functools.cache
    def reader_with(limit: ImageLimit) -> ImageReader:
        assert chat.images
        return replace(chat.images, limit=limit)

    def ids_of(prompt: NumberedPrompt) -> list[int]:
        if "images" not in prompt or images_of(prompt["ids"]):
            return prompt["ids"]
        assert prompt["images"]["limit"]
        reader = reader_with(ImageLimit(*prompt["images"]["limit"]))
        return chat.with_images(prompt["ids"], [reader.read(load_embedded(url)) for url in prompt["images"]["urls"]])

    def sequences() -> Iterator[TokenSequence]:
        for prompt in to_ask:
            own = replace(sampling, max_new_tokens=prompt["room"], group=draws.samples)
            yield from sequences_of([(prompt["number"], ids_of(prompt))], own, key)

    completions = in_order(engine_for(model, sampling, shape), sequences())
    for prompt in to_read:
        group = itertools.islice(completions, draws.samples)
        yield [chat.read(prompt["ids"], each.ids, prompt["tools"], prompt["is_raw"]) for each in group]


def sample_into(
    folder: str, model: DecodingModel, chat: ChatFormat, prompts: PromptFile, draws: Draws, shape: Shape
) -> None:
    """Answer the prompts that the folder lacks. Every process samples them all in step, and the first one writes."""
    is_first = jax.process_index() == 0
    first = from_all_hosts(samples.resume_point(folder) if is_first else None)[0]
    groups = replies_to(model, chat, samples.read_prompts(prompts, first), draws, shape)
    if is_first:
        samples.write_samples(folder, first, prompts.count, groups)
        return
    progress = Progress("sampling answers", prompts.count)
    progress.advance(first)
    for _ in groups:
        progress.advance()
