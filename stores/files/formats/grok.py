"""Grok's `chat_history.jsonl`."""

from collections.abc import Iterator
from typing import Any

from .pieces import Fact, Piece, Place, Record, Words, call, inside, text_of


class Grok:
    def pieces(self, record: Record) -> Iterator[Piece]:
        kind = record.get("type")
        known = kind in ("system", "user", "assistant", "tool_result") and "content" in record
        if known or kind in ("reasoning", "backend_tool_call"):
            yield Fact("time", None)
        text = text_of(record.get("content"))
        if kind == "user":
            reason, index = record.get("synthetic_reason"), record.get("prompt_index")
            if reason == "interjection" or (index is not None and not reason):
                yield from [Place(index)] if type(index) is int else ()
                query = inside("user_query", text)
                yield Words("user", text if query is None else query)
        elif kind == "assistant" and known:
            yield Words("assistant", text)
            calls: Any = record.get("tool_calls") or ()
            yield from (call(each.get("name"), each.get("arguments")) for each in calls)
        elif kind == "backend_tool_call":
            yield call(
                record["kind"].get("tool_type"), record["kind"].get("action", {}).get("query")
            )
