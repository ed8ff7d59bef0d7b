"""What a transcript's records are taken apart into."""

import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, Protocol, cast

Record = dict[str, Any]
# "shell" is a command that the person ran, and "agent" a message from another agent.
Role = Literal["user", "assistant", "shell", "agent"]

_ANSWER = re.compile(r'"="(.*?)(?=, "[^"]*"="|\. You can now continue with|\.?\Z)', re.DOTALL)


class Words(NamedTuple):
    """The texts of neighbours with the same `part_of` make one turn."""

    role: Role
    text: object
    part_of: object = None


class Call(NamedTuple):
    """Of a tool, in brief."""

    text: str


class Fact(NamedTuple):
    name: Literal["id", "first id", "directory", "time"]
    text: object


class Place(NamedTuple):
    """The tool's own number for the prompt that follows."""

    number: int


Piece = Words | Call | Fact | Place


class Format(Protocol):
    """One is made for each reading of a transcript."""

    def pieces(self, record: Record) -> Iterator[Piece]:
        """None for an unknown record. One of the wrong build raises, and counts as damaged."""
        ...


def texts_of(content: object) -> list[str]:
    if isinstance(content, str):
        return [content]
    texts: list[str] = []
    for block in cast("list[object]", content) if isinstance(content, list) else []:
        match block:
            case {"text": str(text)}:
                texts.append(text)
            case {"type": "image" | "local_image" | "input_image"}:
                texts.append("[image]")
            case _:
                pass
    return texts


def text_of(content: object) -> str:
    return "\n\n".join(texts_of(content))


def inside(tag: str, text: str) -> str | None:
    """What stands between the first opening of that tag and its last closing."""
    _, opened, rest = text.partition(f"<{tag}>")
    return rest.rsplit(f"</{tag}>", 1)[0].strip() if opened else None


def call(name: object, arguments: object) -> Call:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    brief = " ".join(f"{name} {text[:400] if arguments else ''}".split())
    return Call(brief if len(brief) <= 160 else f"{brief[:159]}…")


def questions(asked: object) -> str:
    """Those that an assistant puts through a tool, with the answers that it offers.

    A model writes these, so one of the wrong build is no sign of a damaged record.
    """
    texts: list[str] = []
    for each in _listed(asked):
        match each:
            case {"question": str(question), **rest}:
                labels = (_label(option) for option in _listed(rest.get("options")))
                texts.append(f"{question}\n" + textwrap.indent("\n".join(labels), "- "))
            case _:
                texts.append(_label(each))
    return "\n\n".join(texts)


def answers_in(result: str) -> list[str]:
    """From a tool's result that reads "question"="answer", with the person's notes on each."""
    texts: list[str] = []
    for entry in _ANSWER.findall(result):
        chosen, has_notes, notes = entry.partition(" user notes: ")
        texts.append(chosen.partition(" selected preview:\n")[0].removesuffix('"'))
        texts += [notes] * bool(has_notes)
    return texts


def questions_in(arguments: Any) -> str:
    """As `questions`, from a call's arguments in JSON."""
    try:
        return questions(json.loads(arguments)["questions"])
    except (ValueError, LookupError, TypeError):  # as a model may write them; the call is kept
        return ""


def _listed(value: object) -> list[Any]:
    return cast("list[Any]", value) if isinstance(value, list) else []


def _label(option: object) -> str:
    match option:
        case str(label) | {"label": str(label)}:
            return label
        case _:
            return json.dumps(option, ensure_ascii=False)
