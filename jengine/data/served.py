"""A chat's text for training: its last reply follows the prompt that a server would make, and stands as written."""

from typing import NamedTuple

from jengine.data import spellings
from jengine.data.messages import Message
from jengine.data.template import MARK, shared_length, squeezed
from jengine.data.turns import Chat, Turn

_OPEN, _CLOSE = "<think>", "</think>"
_REWRITTEN = (
    "the chat template rewrites earlier turns, so their replies are trained otherwise than they are served; "
    "data.turns=each makes a sample of each reply, and data.turns=last trains only the last"
)
_NO_REASONING = (
    f"the prompt opens {_OPEN} and the reply has no reasoning, so it is trained to close that at once; "
    "a template may have a switch for this, such as data.template_args.enable_thinking=false"
)
_NO_ROOM = (
    "the reply has reasoning, for which a server's prompt leaves no room; "
    "set the template's switch, such as data.template_args.enable_thinking=true"
)


class Served(NamedTuple):
    text: str
    turns: list[Turn]
    notes: list[str]


def as_served(chat: Chat, turns: list[Turn]) -> Served:
    text, notes = chat.text, list[str]()
    if turns and (last := turns[-1]).message + 1 == len(chat.messages):
        prompt, reply, note = _prompt_and_reply(chat, last)
        notes += filter(None, [note])
        earlier = turns[-2].end if len(turns) > 1 else 0
        if prompt.startswith(text[:earlier]):  # Otherwise the earlier turns would move.
            after = len(text) - last.end
            text = prompt + reply
            turns = [*turns[:-1], Turn(last.message, len(prompt), len(text) - after, as_served=True)]
    # A template that never shows reasoning rewrites nothing, and no setting would help.
    earlier_turns = [x for x in turns if x.message + 1 < len(chat.messages) and _CLOSE in chat.template.source]
    if not all(turn.as_served for turn in turns) or any(_lacks_reasoning(chat, turn) for turn in earlier_turns):
        notes.append(_REWRITTEN)
    return Served(text, turns, notes)


def _prompt_and_reply(chat: Chat, turn: Turn) -> tuple[str, str, str | None]:
    """The reply runs to the end of the text. The third value is a warning, where the two do not fit together."""
    before, reply = chat.text[: turn.start], chat.text[turn.start :]
    prompt = before if turn.as_served else chat.prompt(turn.message) or before
    if prompt.rstrip().endswith(_OPEN):
        return prompt, *_after_open_tag(chat, turn, prompt)
    if turn.as_served:
        has_room = _CLOSE in chat.template.source and not prompt.rstrip().endswith(_CLOSE)
        return prompt, (has_room and _with_lost_reasoning(chat, turn)) or reply, None
    adds_to_header = shared_length(prompt, chat.text) > prompt.rfind(chat.template.header)
    if adds_to_header and _thought(chat, turn) and not _lacks_reasoning(chat, turn):
        return before, reply, _NO_ROOM
    if prompt.endswith(chat.template.header):
        prompt += before[len(before.rstrip()) :]  # The space that some templates put before a reply.
    return prompt, reply, None


def _after_open_tag(chat: Chat, turn: Turn, prompt: str) -> tuple[str, str | None]:
    """The reply to a prompt that opens the reasoning. Unless it closes that, a server takes all of it for reasoning."""
    before = chat.text[: turn.start]
    reply = _with_lost_reasoning(chat, turn) or chat.text[turn.start :]
    if reply.lstrip().startswith(_OPEN):
        reply = reply.lstrip().removeprefix(_OPEN).removeprefix(prompt.rpartition(_OPEN)[2])
    if _CLOSE in reply:
        return reply, None
    gap = before.rpartition(_CLOSE)[2] if before.rstrip().endswith(_CLOSE) else "\n\n"
    return _CLOSE + gap + reply, _NO_REASONING


def _written(message: Message) -> str:
    """The message's content, with any reasoning that it keeps apart before it."""
    reasoning = message.get("reasoning_content", "").strip("\n")
    if not reasoning or _CLOSE in message["content"]:
        return message["content"]
    return f"{_OPEN}\n{reasoning}\n{_CLOSE}\n\n{message['content']}"


def _thought(chat: Chat, turn: Turn) -> str:
    return squeezed(_written(chat.messages[turn.message]).rpartition(_CLOSE)[0]).removeprefix(_OPEN)


def _lacks_reasoning(chat: Chat, turn: Turn) -> bool:
    return _thought(chat, turn) not in squeezed(chat.text[turn.start : turn.end])


def _with_lost_reasoning(chat: Chat, turn: Turn) -> str | None:
    """If the template has cut the reasoning, render the turn around a mark, and put the written reply in its place."""
    if not _lacks_reasoning(chat, turn):
        return None
    message = chat.messages[turn.message]
    bare = {key: value for key, value in message.items() if key not in spellings.REASONING} | {"content": MARK}
    marked = chat.with_message(turn.message, bare) or ""
    reply = marked[shared_length(chat.text[: turn.start], marked) :]
    return reply.replace(MARK, _written(message)) if MARK in reply else None
