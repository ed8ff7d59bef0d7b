"""Grok's `chat_history.jsonl`."""

import re
from collections.abc import Iterator
from typing import Any

from .pieces import (
    Fact,
    Piece,
    Place,
    Record,
    Words,
    answers_in,
    call,
    inside,
    questions_in,
    text_of,
)

# As a record's `synthetic_reason`.
_BY_PERSON = (None, "human", "interjection", "direct_bash")
_BY_AGENT = ("agent_message", "parent_human_message")
# Grok gives no reason with these, though they are its own words.
_NOT_TYPED = (
    "<user_info>",
    "<system-reminder>",
    "This session is being continued from",
    "The user approved the plan. Implement",
    "The user wants to revise the plan. Ask the user",
)
_COMMAND = re.compile(r"I executed a terminal command: `(.*?)`\n\nOutput:\n", re.DOTALL)
_PLAN_FEEDBACK = "The user wants to revise the plan. The user said:\n"
_LISTED_ANSWER = re.compile(r"^(?:  Answer|Question \S+): (.*)", re.MULTILINE)
# In a history that Grok has rebuilt, a call has its title for a name.
_ASKING = re.compile(r"ask_user_question|Ask\b.*", re.DOTALL)
_PLANNING = re.compile(r"exit_plan_mode|Plan\b.*", re.DOTALL)


class Grok:
    def __init__(self) -> None:
        # A tool's result is the person's words only if the call was one that they answer.
        self._calls: dict[object, str] = {}

    def pieces(self, record: Record) -> Iterator[Piece]:
        kind = record.get("type")
        known = kind in ("system", "user", "assistant", "tool_result") and "content" in record
        if known or kind in ("reasoning", "backend_tool_call"):
            yield Fact("time", None)
        text = text_of(record.get("content"))
        if kind == "user":
            yield from _prompt(text, record.get("synthetic_reason"), record.get("prompt_index"))
        elif kind == "assistant" and known:
            yield from self._reply(text, record.get("tool_calls") or ())
        elif kind == "tool_result":
            yield Words("user", _answer(self._calls.pop(record.get("tool_call_id"), ""), text))
        elif kind == "backend_tool_call":
            yield call(
                record["kind"].get("tool_type"), record["kind"].get("action", {}).get("query")
            )

    def _reply(self, text: str, calls: Any) -> Iterator[Piece]:
        together = object()
        yield Words("assistant", text, together)
        for each in calls:
            self._calls[each.get("id")] = name = str(each.get("name"))
            if _ASKING.fullmatch(name):
                yield Words("assistant", questions_in(each.get("arguments")), together)
            yield call(each.get("name"), each.get("arguments"))


def _prompt(text: str, reason: object, index: object) -> Iterator[Piece]:
    """It has no `index` after a compaction, nor in a history that Grok has rebuilt."""
    if reason in _BY_AGENT:
        yield Words("agent", text)
    elif reason not in _BY_PERSON:
        return
    elif index is None and (command := _COMMAND.match(text)):
        yield Words("shell", command[1])
    elif (query := inside("user_query", text)) is not None or not (
        index is None and text.lstrip().startswith(_NOT_TYPED)
    ):
        yield from [Place(index)] if type(index) is int else ()
        yield Words("user", (text if query is None else query).removeprefix(_PLAN_FEEDBACK))


def _answer(tool: str, result: str) -> str:
    if _ASKING.fullmatch(tool):
        return "\n\n".join(answers_in(result) or _LISTED_ANSWER.findall(result))
    is_feedback = _PLANNING.fullmatch(tool) and result.startswith(_PLAN_FEEDBACK)
    return result.removeprefix(_PLAN_FEEDBACK) if is_feedback else ""
