"""An archive's file: front matter, and a section for each turn.

No text can pose as a section, so the file alone is enough to rebuild the index, and to keep what a
transcript no longer has.
"""

import contextlib
import html
import itertools
import json
import re
import textwrap
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .formats.pieces import Role
from .reading import Speech

_TURNS: dict[Role, str] = {"user": "User", "assistant": "Assistant"}
_HEADINGS: dict[Role, str] = {**_TURNS, "shell": "Shell", "agent": "Another agent"}
_TOOL = "    tool: "
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")

# What would read as the archive's own, in a viewer or as plain text. Its marks are escaped.
_LINE = r"(?:^|(?<=[\u2028\u2029]))(?:[ \t>]|[-+*](?= )|[0-9]{1,9}[.)](?= ))*+"
_REST = r"[^\n\u2028\u2029]{0,200}"
_MAY_POSE = re.compile(
    rf"{_LINE}(?:(?P<hashes>#{{1,6}}+)(?=(?P<after_hashes>{_REST}))"
    rf"|tool(?P<colon>:)(?= )(?<={_TOOL[:-1]})"
    rf"|(?P<above>{_REST})\n[ \t>]*+(?P<underline>[-=])(?=[-=]*+[ \t]*+$))"
    rf"|(?<!\\)(?P<tag><)(?=(?P<in_tag>h[1-6]\b[^\n]{{0,200}}?)</h)",
    re.MULTILINE | re.IGNORECASE,
)
_UNSEEN = re.compile(r"<[^<>]*>|\]\([^()]*\)|[\W_]")  # markup, and all but letters and digits
_TITLES = {_UNSEEN.sub("", title).casefold() for title in _HEADINGS.values()}


class Section(NamedTuple):
    """As it stands in the file."""

    role: Role
    text: str
    tools: str  # their lines
    place: int | None = None

    @classmethod
    def of(cls, speech: Speech) -> "Section":
        text = clean(speech.text)
        if speech.role == "shell":
            text = textwrap.indent(f"! {text}", "    ")
        tools = "\n".join(f"{_TOOL}{clean(call)}" for call in speech.tools)
        return cls(speech.role, escaped(text), tools, speech.place)

    @property
    def heading(self) -> str:
        return f"## {_HEADINGS[self.role]}"

    @property
    def body(self) -> str:
        return f"{self.text}\n\n{self.tools}".rstrip()


def clean(text: str) -> str:
    """Without what a terminal would obey, or UTF-8 can't hold."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))


def escaped(text: str) -> str:
    """To do it twice changes nothing more."""

    def escape(found: re.Match[str]) -> str:
        title = found["after_hashes"] or found["above"] or f"<{found['in_tag']}"
        if not found["colon"] and not _reads_as_title(title):
            return found[0]
        marks = found["hashes"] or found["colon"] or found["underline"] or found["tag"]
        return found[0].removesuffix(marks) + "".join(f"\\{mark}" for mark in marks)

    return _MAY_POSE.sub(escape, text)


def _reads_as_title(markup: str) -> bool:
    seen = unicodedata.normalize("NFKC", html.unescape(markup))
    return _UNSEEN.sub("", seen).casefold() in _TITLES


def front_matter(fields: Mapping[str, object]) -> str:
    lines = (f"{name}: {json.dumps(value, ensure_ascii=False)}\n" for name, value in fields.items())
    return clean(f"---\n{''.join(lines)}---\n")


class ArchiveFile:
    """Reads one that any release has written, a section at a time."""

    def __init__(self, path: Path) -> None:
        self.front: dict[str, Any] = {}
        self._path = path
        for line in self._lines():
            if line == "---" and self.front:
                break
            name, _, value = line.partition(": ")
            with contextlib.suppress(ValueError):  # the opening line, or one that was edited
                self.front[name] = json.loads(value)

    def sections(self) -> Iterator[Section]:
        # Before there were `asides`, a heading of theirs could only be a line of somebody's text.
        roles = _HEADINGS if "asides" in self.front else _TURNS
        by_heading: dict[str, Role] = {f"## {title}": role for role, title in roles.items()}
        places = iter(self.front.get("places") or ())
        role: Role | None = None
        lines: list[str] = []
        for line, following in itertools.pairwise(itertools.chain(self._lines(), [""])):
            if line in by_heading and lines[-1:] == [""] and not following:
                if role:
                    yield _section(role, lines, next(places, None))
                role, lines = by_heading[line], []
            else:
                lines.append(line)
        if role:
            yield _section(role, lines, next(places, None))

    def _lines(self) -> Iterator[str]:
        with self._path.open(encoding="utf-8-sig", errors="replace") as file:
            yield from (line.removesuffix("\n") for line in file)


def _section(role: Role, lines: list[str], place: int | None) -> Section:
    body = "\n".join(lines).strip("\n")
    text, _, last = body.rpartition("\n\n")
    if not text or not all(line.startswith(_TOOL) for line in last.split("\n")):
        text, last = body, ""
    return Section(role, escaped(text), last, place)
