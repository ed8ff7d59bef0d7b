"""What each agent CLI's records mean."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

Record = dict[str, Any]


class Piece(NamedTuple):
    """`role` is "user", "assistant" or "tool"; or a fact: "id", "directory" or "time".

    The texts of neighbours with the same `part_of` make one turn.
    """

    role: str
    text: object
    part_of: object = None


_REMINDER = re.compile(r"\A(?:\s*<system-reminder>.*?</system-reminder>)+", re.DOTALL)
_NOT_TYPED = (
    "<command-name>",
    "<command-message>",
    "<local-command-",
    "<bash-stdout>",
    "<bash-stderr>",
    "<task-notification>",
    "[Request interrupted",
)


def _texts(content: object) -> list[str]:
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


def _tool(name: object, arguments: object) -> Piece:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    brief = " ".join(f"{name} {text[:400] if arguments else ''}".split())
    return Piece("tool", brief if len(brief) <= 160 else f"{brief[:159]}…")


def _codex(record: Record) -> Iterator[Piece]:
    payload: Any = record.get("payload")
    if not isinstance(record.get("payload"), dict):
        return
    yield Piece("time", record.get("timestamp"))
    item: Any = payload.get("item")
    match record.get("type"), payload.get("type"):
        case "session_meta", _:
            yield Piece("first id", payload.get("id"))  # a fork replays its parent's later
            yield Piece("directory", payload.get("cwd"))
        case "event_msg", "user_message":
            yield Piece("user", payload.get("message"))
        case "event_msg", "item_completed" if item and item["type"] == "UserMessage":
            yield Piece("user", "\n\n".join(_texts(item.get("content"))))
        case "response_item", "message" if payload.get("role") == "assistant":
            yield Piece("assistant", "\n\n".join(_texts(payload.get("content"))))
        case "response_item", "function_call" | "custom_tool_call":
            yield _tool(payload.get("name"), payload.get("arguments") or payload.get("input"))
        case _:
            pass


def _grok(record: Record) -> Iterator[Piece]:
    kind = record.get("type")
    known = kind in ("system", "user", "assistant", "tool_result") and "content" in record
    if known or kind in ("reasoning", "backend_tool_call"):
        yield Piece("time", None)
    text = "\n\n".join(_texts(record.get("content")))
    if kind == "user":
        reason = record.get("synthetic_reason")
        if reason == "interjection" or (record.get("prompt_index") is not None and not reason):
            _, opened, query = text.partition("<user_query>")
            yield Piece("user", query.rsplit("</user_query>", 1)[0] if opened else text)
    elif kind == "assistant" and known:
        yield Piece("assistant", text)
        calls: Any = record.get("tool_calls") or ()
        yield from (_tool(call.get("name"), call.get("arguments")) for call in calls)
    elif kind == "backend_tool_call":
        yield _tool(record["kind"].get("tool_type"), record["kind"].get("action", {}).get("query"))


def _claude_code(record: Record) -> Iterator[Piece]:
    kind = record.get("type")
    speaks = kind in ("user", "assistant") and "message" in record
    if (
        speaks
        or "sessionId" in record
        or kind in ("summary", "file-history-snapshot", "attachment")
    ):
        yield Piece("time", record.get("timestamp"))
    if record.get("isSidechain") or record.get("isMeta") or record.get("isCompactSummary"):
        return
    yield from [Piece("id", record["sessionId"])] if "sessionId" in record else ()
    yield from [Piece("directory", record["cwd"])] if speaks and "cwd" in record else ()
    if kind == "attachment" and record["attachment"].get("type") == "queued_command":
        yield _typed(record["attachment"].get("prompt"))
    elif speaks and kind == "user":
        yield _typed(record["message"].get("content"))
    elif speaks:
        message = record["message"]
        content: Any = message.get("content") or ()
        yield Piece("assistant", "\n\n".join(_texts(content)), message.get("id"))
        for block in () if isinstance(content, str) else content:
            if block.get("type") == "tool_use":
                yield _tool(block.get("name"), block.get("input"))


def _without_reminders(text: str) -> str:
    text = _REMINDER.sub("", text).strip()
    return text.partition("\n<system-reminder>")[0] if text.endswith("</system-reminder>") else text


def _typed(content: object) -> Piece:
    texts = map(_without_reminders, _texts(content))
    return Piece("user", "\n\n".join(t for t in texts if t and not t.startswith(_NOT_TYPED)))


# A record that yields nothing is unknown. One of the wrong build raises, and counts as damaged.
FORMATS: dict[str, Callable[[Record], Iterator[Piece]]] = {
    "codex": _codex,
    "grok": _grok,
    "claude-code": _claude_code,
}
