"""An agent's prompt is written when its episode starts, since it has the tools and the first observation."""

from tpu_engine.data.chat.format import ChatFormat
from tpu_engine.data.chat.tool_results import check_calls_work
from tpu_engine.data.conversations.messages import Message
from tpu_engine.data.conversations.tools import FunctionJson
from tpu_engine.data.images.marks import with_marks
from tpu_engine.data.images.patches import patches_of
from tpu_engine.errors import BadInput


def first_prompt(
    chat: ChatFormat, messages: list[Message], tools: list[FunctionJson], prepared: list[int]
) -> list[int]:
    """Return an episode's first tokens. A prompt is never cut, since it would lose its tools or its question.

    The messages have a tag for each image of the row's `prepared` prompt.
    """
    if tools:
        check_calls_work(chat)
    images = patches_of(prepared)
    ids = chat.prompt_ids(with_marks(messages, [image.name for image in images]), tools or None, images=images)
    if len(ids) > chat.data.prompt_room:
        raise BadInput(
            f"with its tools and its first observation, a prompt has {len(ids)} tokens, and there is room for "
            f"{chat.data.prompt_room}; raise data.max_length, and data.max_prompt_length if it is set"
        )
    return ids
