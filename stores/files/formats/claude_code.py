"""Claude Code's transcripts."""

import re
from collections.abc import Iterator
from typing import Any, cast

from .pieces import (
    Fact,
    Piece,
    Record,
    Words,
    answers_in,
    call,
    inside,
    questions,
    text_of,
    texts_of,
)

_REMINDER = re.compile(r"\A(?:\s*<system-reminder>.*?</system-reminder>)+", re.DOTALL)
# What is selected or open in an editor. It may hold any text, and so its own closing tag too.
_FROM_EDITOR = re.compile(r"^<(ide_[a-z_]+)>.*</\1>", re.DOTALL | re.MULTILINE)
_NOT_TYPED = (
    "<local-command-",
    "<bash-stdout>",
    "<bash-stderr>",
    "<task-notification>",
    "[Request interrupted",
)
_SLASH_COMMAND = ("<command-name>", "<command-message>")
_BY_AGENT = ("<agent-message", "<teammate-message", "<cross-session-message")
_PEOPLE = (None, "human", "user", "channel")  # as the `kind` of a prompt's `origin`
_OBJECTION = re.compile(
    r"The user doesn't want to proceed with this tool use\..{0,200}? the user said:\n", re.DOTALL
)


class ClaudeCode:
    def __init__(self) -> None:
        # A tool's result is the person's words only if the call was one that they answer.
        self._calls: dict[object, Record] = {}

    def pieces(self, record: Record) -> Iterator[Piece]:
        kind = record.get("type")
        speaks = kind in ("user", "assistant") and "message" in record
        other = kind in ("summary", "file-history-snapshot", "attachment")
        if speaks or other or "sessionId" in record:
            yield Fact("time", record.get("timestamp"))
        if record.get("isSidechain") or record.get("isMeta") or record.get("isCompactSummary"):
            return
        yield from [Fact("id", record["sessionId"])] if "sessionId" in record else ()
        yield from [Fact("directory", record["cwd"])] if speaks and "cwd" in record else ()
        if kind == "attachment" and record["attachment"].get("type") == "queued_command":
            yield from _typed(record["attachment"].get("prompt"), record["attachment"], record)
        elif kind == "system" and record.get("subtype") == "local_command":
            yield Words("user", _slash_command(record.get("content") or ""))
        elif speaks and kind == "user":
            content = record["message"].get("content")
            for result in _blocks(content, "tool_result"):
                yield from self._result(result, record.get("toolUseResult"))
            yield from _typed(content, record)
        elif speaks:
            yield from self._reply(record["message"])

    def _reply(self, message: Record) -> Iterator[Piece]:
        yield Words("assistant", text_of(message.get("content")), message.get("id"))
        for use in _blocks(message.get("content"), "tool_use"):
            name, given = use.get("name"), _record(use.get("input"))
            self._calls[use.get("id")] = {"name": name, "plan": given.get("plan")}
            if name == "ExitPlanMode":
                yield Words("assistant", given.get("plan"), message.get("id"))
            elif name == "AskUserQuestion":
                yield Words("assistant", questions(given.get("questions")), message.get("id"))
            yield call(name, use.get("input"))

    def _result(self, result: Record, details: object) -> Iterator[Piece]:
        use, told = self._calls.pop(result.get("tool_use_id"), {}), _record(details)
        name, text = str(use.get("name", "mcp__")), text_of(result.get("content"))
        if result.get("is_error"):
            # A server's tool may say anything in its error, and the built-in ones don't.
            if not name.startswith("mcp__") and (objection := _OBJECTION.match(text)):
                yield Words("user", text[objection.end() :].partition("\n\nNote: The user's")[0])
        elif name == "AskUserQuestion":
            answers = [*_record(told.get("answers")).values()] or answers_in(text)
            notes = (
                _record(each).get("notes") for each in _record(told.get("annotations")).values()
            )
            yield Words("user", "\n\n".join(map(_as_text, [*answers, *filter(None, notes)])))
        elif (
            name == "ExitPlanMode" and told.get("plan") != use["plan"]
        ):  # kept in a file, or edited
            yield Words("assistant", told.get("plan"))


def _record(value: object) -> Record:
    return cast("Record", value) if isinstance(value, dict) else {}


def _blocks(content: Any, kind: str) -> list[Record]:
    blocks: Any = () if isinstance(content, str) else content or ()
    return [block for block in blocks if _record(block).get("type") == kind]


def _as_text(answer: Any) -> str:
    return answer if isinstance(answer, str) else ", ".join(answer)


def _without_additions(text: str) -> str:
    text = _REMINDER.sub("", text).strip()
    if "</ide_" in text:
        text = _FROM_EDITOR.sub("", text).strip()
    return text.partition("\n<system-reminder>")[0] if text.endswith("</system-reminder>") else text


def _slash_command(text: str) -> str:
    """Without arguments it is no prompt."""
    arguments = inside("command-args", text) if text.startswith(_SLASH_COMMAND) else None
    name = inside("command-name", text.partition("<command-args>")[0]) or ""
    return f"/{name.removeprefix('/')} {arguments}" if arguments else ""


def _typed(content: object, *records: Record) -> Iterator[Words]:
    by_person = all(_record(record.get("origin")).get("kind") in _PEOPLE for record in records)
    together = object()
    for text in map(_without_additions, texts_of(content)):
        if text.startswith(_NOT_TYPED):
            continue
        if not by_person or text.startswith(_BY_AGENT):
            yield Words("agent", text, together)
        elif text.startswith("<bash-input>"):
            yield Words("shell", inside("bash-input", text))
        else:
            is_command = text.startswith(_SLASH_COMMAND)
            yield Words("user", _slash_command(text) if is_command else text, together)
