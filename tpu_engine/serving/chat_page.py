"""A page for chat and plain prompts, on the same batcher as the API."""

import html
from collections.abc import AsyncIterator
from typing import Any

import gradio as gr
from fastapi import FastAPI

from tpu_engine.errors import BadInput
from tpu_engine.serving.batcher import Batcher
from tpu_engine.serving.refusal import Refusal
from tpu_engine.serving.text import StreamedAnswer


def mount_page(app: FastAPI, batcher: Batcher, name: str) -> None:
    async def write(prompt: Any, temperature: float, max_tokens: int) -> AsyncIterator[str]:
        is_chat = not isinstance(prompt, str)
        text = ""
        try:
            ids = batcher.model.encode(prompt, is_chat)
            room = max(1, min(int(max_tokens), batcher.model.context - len(ids)))
            async for piece in StreamedAnswer(batcher, ids, room, temperature, continues=not is_chat).pieces():
                text += piece
                yield text
        except (Refusal, BadInput) as error:
            raise gr.Error(html.escape(getattr(error, "message", str(error))), print_exception=False) from None
        yield text

    async def chat(
        message: str, turns: list[dict[str, str]], temperature: float, max_tokens: int
    ) -> AsyncIterator[Any]:
        turns = [*turns, {"role": "user", "content": message}]
        async for text in write(turns, temperature, max_tokens):
            so_far = [*turns, {"role": "assistant", "content": text}]
            # Even without Markdown, Gradio shows a message as HTML.
            yield "", so_far, [turn | {"content": html.escape(turn["content"])} for turn in so_far]

    with gr.Blocks(title="podtune", analytics_enabled=False) as page:
        gr.HTML(f"<h2>{html.escape(name)}</h2>")
        with gr.Row():
            temperature = gr.Slider(0, 2, 0.7, step=0.05, label="Temperature")
            max_tokens = gr.Slider(
                1, min(2048, batcher.model.context), min(256, batcher.model.context), step=1, label="New tokens"
            )
        with gr.Tab("Chat", visible=bool(batcher.model.tokenizer.chat_template)):
            turns = gr.State([])
            shown = gr.Chatbot(render_markdown=False, latex_delimiters=[], show_label=False)
            message = gr.Textbox(label="Message", submit_btn=True)
            message.submit(
                chat, [message, turns, temperature, max_tokens], [message, turns, shown], concurrency_limit=None
            )
            shown.clear(list, None, turns)
        with gr.Tab("Plain prompt"):
            prompt = gr.Textbox(label="Prompt", lines=4)
            button = gr.Button("Continue")
            button.click(
                write,
                [prompt, temperature, max_tokens],
                gr.Textbox(label="Continuation", lines=8),
                concurrency_limit=None,
            )
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["monospace"])  # Its own come from the web.
    gr.mount_gradio_app(
        app, page, "/", theme=theme, css=".message { white-space: pre-wrap }", footer_links=[], ssr_mode=False
    )
