"""The body of a chat completion request, and the prompt that it makes."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from jengine.data.content import IMAGE
from jengine.data.images import ImageFile, from_data_uri
from jengine.server.messages import Draws, Id, Loose, Options, StopString, parse
from jengine.server.prompts import Prompt
from jengine.server.refusal import Refusal
from jengine.server.served import Served

# Clients send these values by default, and they change nothing.
_NEUTRAL = {"response_format": {"type": "text"}, "tool_choice": "none", "repetition_penalty": 1}
_NOT_FOR_THE_MODEL = {"user", "metadata", "store", "parallel_tool_calls", "safety_identifier", "prompt_cache_key"}


class Url(Loose):
    url: str


class Part(Loose):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: Url = Url(url="")


class ChatMessage(Options):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[Part], Field(fail_fast=True)]
    name: str | None = None


class StreamOptions(Loose):
    include_usage: bool = False


class ChatRequest(Draws):
    model: Id
    messages: Annotated[list[ChatMessage], Field(min_length=1, max_length=4096, fail_fast=True)]
    n: Annotated[int, Field(gt=0, le=128)] = 1
    stop: StopString | Annotated[list[StopString], Field(max_length=64)] = Field(default_factory=list)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class _AnyObject(Loose, extra="allow"):
    pass


def parse_chat(body: bytes) -> ChatRequest:
    given = {
        "max_tokens" if name == "max_completion_tokens" else name: value
        for name, value in (parse(_AnyObject, body).model_extra or {}).items()
        if value not in (None, _NEUTRAL.get(name)) and name not in _NOT_FOR_THE_MODEL
    }
    return parse(ChatRequest, given)


def chat_prompt(chat: ChatRequest, served: Served) -> Prompt:
    if (renderer := served.renderer) is None or not renderer.tokenizer.chat_template:
        raise Refusal("the model has no chat template; start the server with one, as data.chat_template")
    for name in sorted(chat.chat_template_kwargs.keys() - renderer.template.argument_names):
        raise Refusal(f"chat_template_kwargs: the chat template has no argument {name!r:.80}")
    images: list[bytes] = []

    def text_of(part: Part) -> str:
        if part.type == "text":
            return part.text
        if renderer.processor is None:
            raise Refusal("this model takes no images")
        if not part.image_url.url.startswith("data:"):
            raise Refusal("image_url: the server fetches no URL and opens no file; send a data: URI")
        images.append(from_data_uri(part.image_url.url, f"image {len(images) + 1}"))
        return IMAGE

    messages = [
        {
            "role": "system" if x.role == "developer" else x.role,
            "content": x.content if isinstance(x.content, str) else "".join(map(text_of, x.content)),
        }
        | ({"name": x.name} if x.name else {})
        for x in chat.messages
    ]
    files = [ImageFile(f"image {number}", data) for number, data in enumerate(images, 1)]
    example = {"messages": messages, "images": files, "template_args": chat.chat_template_kwargs, "unanswered": True}
    rendered = renderer(example, served.max_length + 1)
    ids = np.asarray(rendered.tokens[:-1], np.int32)  # The last token stands for the reply.
    if not rendered.complete or len(ids) > served.max_length:
        raise Refusal(f"the messages take more than {served.max_length:,} tokens, which is serve.max_length")
    return Prompt(ids, images)
