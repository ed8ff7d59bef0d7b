"""Codex's rollouts: records with a `payload`, or in those of 2025 the bare items."""

import json
import re
from collections.abc import Iterator
from typing import Any

from .pieces import Fact, Piece, Record, Words, call, inside, questions_in, text_of, texts_of

# With the tool's name, for a call that gives none.
_CALLS = {
    "function_call": "shell",
    "custom_tool_call": "shell",
    "local_shell_call": "shell",
    "web_search_call": "web_search",
    "tool_search_call": "tool_search",
    "image_generation_call": "image_generation",
}
_ITEMS = ("message", "reasoning", "function_call_output", *_CALLS)
_INJECTED = (
    "<environment_context>",
    "<user_instructions>",
    "<user_shell_command>",
    "<turn_aborted>",
    "# AGENTS.md instructions",
)
_DIRECTORY = re.compile(r"<cwd>(.*?)</cwd>|^Current working directory: (.*)", re.MULTILINE)


class Codex:
    def __init__(self) -> None:
        self._by_agent: bool | None = None  # whether another agent began this conversation
        self._questions: set[object] = set()  # the calls that the person is to answer

    def pieces(self, record: Record) -> Iterator[Piece]:
        if not isinstance(record.get("payload"), dict):
            yield from self._bare(record)
            return
        payload: Record = record["payload"]
        yield Fact("time", record.get("timestamp"))
        item: Any = payload.get("item")
        prompter = "agent" if self._by_agent else "user"
        match record.get("type"), payload.get("type"):
            case "session_meta", _:  # a fork replays its parent's later
                yield Fact("first id", payload.get("id"))
                yield Fact("directory", payload.get("cwd"))
                if self._by_agent is None:
                    self._by_agent = _is_sub_agent(payload)
            case "event_msg", "user_message":
                yield Words(prompter, payload.get("message"))
            case "event_msg", "item_completed" if item and item["type"] == "UserMessage":
                yield Words(prompter, text_of(item.get("content")))
            case "response_item", _:
                yield from self._item(payload)
            case _:
                pass

    def _bare(self, record: Record) -> Iterator[Piece]:
        """Such a file has no events, so its prompts are among the items with the user's role."""
        if "type" not in record and {"id", "timestamp"} <= record.keys():
            yield from (Fact("first id", record["id"]), Fact("time", record["timestamp"]))
        elif record.get("record_type") == "state":
            yield Fact("time", None)
        elif record.get("type") in _ITEMS:
            yield from self._item(record)
            if record.get("role") == "user":
                texts = [text.strip() for text in texts_of(record.get("content"))]
                for context in (text for text in texts if text.startswith(_INJECTED[0])):
                    found = _DIRECTORY.search(context)
                    yield Fact("directory", found and (found[1] or found[2]))
                yield Words("user", "\n\n".join(t for t in texts if not t.startswith(_INJECTED)))

    def _item(self, item: Record) -> Iterator[Piece]:
        kind, role = item.get("type"), item.get("role")
        if kind == "message" and role == "assistant":
            yield Words("assistant", text_of(item.get("content")))
        elif kind == "message" and role == "user" and not self._by_agent:
            for text in texts_of(item.get("content")):
                if text.startswith("<user_shell_command>"):
                    # The command's output follows, and may hold any tag.
                    whole = (inside("user_shell_command", text) or "").partition("\n<result>")[0]
                    yield Words("shell", inside("command", whole) or whole)
        elif kind in _CALLS:
            arguments = item.get("arguments") or item.get("input") or item.get("action")
            if item.get("name") == "request_user_input":
                self._questions.add(item["call_id"])
                yield Words("assistant", questions_in(arguments))
            yield call(item.get("name", _CALLS[kind]), arguments)
        elif kind == "function_call_output" and item.get("call_id") in self._questions:
            yield Words("user", _answers(item["output"]))


def _is_sub_agent(session: Record) -> bool:
    source = session.get("source")
    spawned = isinstance(source, dict) and "subagent" in source
    return spawned or session.get("thread_source") == "subagent"


def _answers(output: str) -> str:
    """Where the person gave none, the output is a sentence."""
    given: Any = json.loads(output)["answers"] if output.startswith("{") else {}
    return "\n\n".join(answer for each in given.values() for answer in each["answers"])
