"""Users' names and payloads in their stored form, which holds no control character.

So a tab can join fields, no NUL cuts text short in SQLite, and a store stays readable in its
own shell.
"""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any, cast

from ...messages import InvalidType, InvalidValue, checks

MAX_PAYLOAD_BYTES = 1 << 20
MAX_HEADER_BYTES = 8192
MAX_DEPTH = 100

_special = re.compile(r"[\x00-\x1f\\\ud800-\udfff]").search
_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, check_circular=False, separators=(",", ":")
).encode


def escape(text: str) -> str:
    return text.encode("unicode_escape").decode() if _special(text) else text


def unescape(text: str) -> str:
    return text.encode().decode("unicode_escape") if "\\" in text else text


def stored_name(option: str, value: object) -> str:
    if type(value) is str and len(value) <= 256 and not _special(value):
        return value
    return escape(str.__str__(checks.name(option, value)))


def stored_key(tenant: object, key: object) -> str:
    return f"{stored_name('tenant', tenant)}\t{stored_name('key', key)}"


def stored_identity(
    queue: Any, tenant: Any, key: Any, name: Any, option: str = "name"
) -> tuple[str, str, str]:
    """A queue, a key and a timer's name or a task's kind, whichever `option` says.

    Most need no change, and one look at them all tells.
    """
    if type(queue) is type(tenant) is type(key) is type(name) is str:
        joined = f"{queue}{tenant}{key}{name}"
        if len(joined) <= 256 and joined.isprintable() and "\\" not in joined:
            return queue, f"{tenant}\t{key}", name
    return stored_name("queue", queue), stored_key(tenant, key), stored_name(option, name)


def split_key(stored: str) -> tuple[str, str]:
    """One with a damaged escape is given as it is stored, so that its tasks still run."""
    tenant, _, key = stored.partition("\t")
    try:
        return (unescape(tenant), unescape(key)) if "\\" in stored else (tenant, key)
    except ValueError:
        return tenant, key


def tenant_of(stored_key: str) -> str:
    return stored_key.partition("\t")[0]


def from_bytes(raw: bytes) -> str:
    """Damaged bytes survive this, and `to_bytes` gives them back."""
    return raw.decode("utf-8", "surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def dump(payload: object) -> str:
    """JSON, or an error that says why it is none."""
    if payload is None:
        return "null"
    _weigh(payload, 0, MAX_PAYLOAD_BYTES)
    try:
        text = _encode(payload)
    except ValueError as error:
        raise InvalidValue(f"payload is not JSON, which has no NaN or infinity: {error}") from None
    if not text.isascii():
        raw = text.encode(errors="backslashreplace")  # a lone surrogate becomes its JSON escape
        text, size = raw.decode(), len(raw)
    else:
        size = len(text)
    if size > MAX_PAYLOAD_BYTES:
        raise _too_big()
    return text


def dump_named(what: str, value: object, most: int = MAX_PAYLOAD_BYTES) -> str:
    """Like `dump`, for a value that is no payload."""
    try:
        text = dump(value)
    except (InvalidType, InvalidValue) as error:
        raise type(error)(str(error).replace("payload", what, 1)) from None
    if len(to_bytes(text)) > most:
        raise InvalidValue(f"{what} is over {most} bytes as JSON")
    return text


def content_of(
    payload: object, own: Mapping[str, str] | None, added: Mapping[str, str] | None = None
) -> str:
    """The payload as JSON. If there are headers, a tab and their JSON follow."""
    if own is None and not added:
        return dump(payload)
    return with_headers(dump(payload), own, added)


def with_headers(
    payload: str, own: Mapping[str, str] | None, added: Mapping[str, str] | None = None
) -> str:
    """As `content_of`, for a payload that is JSON already. Its `own` headers win."""
    headers: dict[Any, Any] = {**(added or {})}
    headers |= {} if own is None else checks.instance("headers", own, Mapping)  # pyright: ignore
    if not all(isinstance(part, str) for pair in headers.items() for part in pair):
        raise InvalidType(f"headers must map strings to strings, not {reprlib.repr(headers)}")
    stored = json.dumps(headers, separators=(",", ":"))
    if len(stored) > MAX_HEADER_BYTES:
        raise InvalidValue(f"headers are over {MAX_HEADER_BYTES} bytes as JSON")
    return f"{payload}\t{stored}" if headers else payload


def load_content(content: str) -> tuple[Any, dict[str, str]]:
    """The payload and the headers. Raises `ValueError` if either is damaged."""
    payload, _, rest = content.partition("\t")
    stored = rest.partition("\t")[0]  # the terms of a call may follow
    headers = load(stored) if stored else dict[str, str]()
    if not isinstance(headers, dict):
        raise ValueError("its headers are damaged")
    return load(payload), cast("dict[str, str]", headers)


def load(text: str) -> Any:
    """Raises `ValueError` if the text is damaged."""
    if text == "null":
        return None
    try:
        return json.loads(text if text.isascii() else text.encode())
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error


def load_or_bytes(text: str) -> Any:
    try:
        return load(text)
    except ValueError:
        return to_bytes(text)


def _weigh(value: object, depth: int, room: int) -> int:
    """Check the types, and give up early on what is too big. Returns the room left."""
    if isinstance(value, str):
        room -= len(value) + 1
    elif value is None or isinstance(value, int | float):
        room -= 1
    elif isinstance(value, dict | list | tuple):
        if depth == MAX_DEPTH:
            raise InvalidValue(f"payload is nested more than {MAX_DEPTH} deep")
        items = cast("Any", value)
        room -= 1
        if isinstance(value, dict):
            for key in items:
                if not isinstance(key, str):
                    raise InvalidType(f"payload is not JSON: key {reprlib.repr(key)} is no string")
                room -= len(key)
            items = items.values()
        for item in items:
            room = _weigh(item, depth + 1, room)
    else:
        raise InvalidType(f"payload is not JSON: it holds a {type(value).__name__}")
    if room < 0:
        raise _too_big()
    return room


def _too_big() -> InvalidValue:
    return InvalidValue("payload is over 1 MiB as JSON: store the data elsewhere, and pass its key")
