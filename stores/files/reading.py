"""Reads a transcript line by line."""

import contextlib
import io
import json
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple
from urllib.parse import unquote

import attrs

from ...messages import SourceError, Transcript, Turn, checks
from ..paths import absolute
from .formats import FORMATS
from .formats.pieces import Call, Fact, Piece, Place, Role, Words

MAX_LINE = 32 << 20


def read_transcript(
    path: str | os.PathLike[str], source: Literal["codex", "grok", "claude-code"]
) -> Transcript:
    """What the person typed and the assistant answered, in the file at `path`.

    `source` is the tool that wrote it. Raises `SourceError` if it is no such transcript.
    """
    reader = Reader(Path(absolute(path)), checks.choice("source", source, FORMATS))
    speeches = list(reader.speeches())
    turns = (Turn(s.role, s.text, s.tools) for s in speeches if s.role in ("user", "assistant"))
    commands = (speech.text for speech in speeches if speech.role == "shell")
    return attrs.evolve(reader.facts(), turns=tuple(turns), commands=tuple(commands))


class Speech(NamedTuple):
    """A turn, or something beside the turns. `place` numbers its prompt, if the tool does."""

    role: Role
    text: str
    tools: tuple[str, ...]
    place: int | None


def _as_agents(piece: Piece) -> Piece:
    if isinstance(piece, Words) and piece.role in ("user", "shell"):
        return piece._replace(role="agent")
    return piece


class Reader:
    def __init__(self, path: Path, source: str) -> None:
        self._path = path
        self._source = source
        self._facts: dict[str, str] = {}
        self._damaged = 0
        self._is_sub_agents = False  # whether the prompts are another agent's

    def speeches(self) -> Iterator[Speech]:
        if self._source == "grok":
            self._read_summary(self._path.with_name("summary.json"))
        last: Speech | None = None
        part_of, place, texts, tools = None, None, list[str](), list[str]()
        for piece in self._pieces():
            if isinstance(piece, Place):
                place = piece.number
            elif not isinstance(piece.text, str) or not (text := piece.text.strip()):
                continue
            elif isinstance(piece, Call):
                tools.append(text)
            elif isinstance(piece, Fact):
                self._note(piece.name, text)
            elif (
                last and part_of is not None and (piece.role, piece.part_of) == (last.role, part_of)
            ):
                texts.append(text)
            else:
                # Calls made before the assistant's first words are its own, not the prompt's.
                early = piece.role == "assistant" and not (last and last.role == "assistant")
                if last:
                    yield last._replace(text="\n\n".join(texts), tools=() if early else (*tools,))
                last = Speech(piece.role, "", (), place)
                part_of, texts, tools = piece.part_of, [text], tools * early
        if last:
            yield last._replace(text="\n\n".join(texts), tools=(*tools,))

    def facts(self) -> Transcript:
        """Once the speeches have been read."""
        path, facts = self._path.absolute(), self._facts
        id = path.name.removesuffix(".zst").removesuffix(".jsonl")
        if self._source == "grok":
            id = path.parent.name
            facts.setdefault("directory", unquote(path.parent.parent.name))
        known = map(facts.get, ("directory", "started", "ended"))
        return Transcript(
            self._source, facts.get("id", id), next(known), next(known), next(known), self._damaged
        )

    def _note(self, fact: str, text: str) -> None:
        if fact == "time":
            self._facts.setdefault("started", text)
            self._facts["ended"] = text
        elif fact == "id":
            self._facts["id"] = text
        else:
            self._facts.setdefault(fact.removeprefix("first "), text)

    def _read_summary(self, path: Path) -> None:
        if not path.is_file() or path.is_symlink():
            return
        try:
            summary = json.loads(path.read_bytes())
            info = summary.get("info", {})
            times = {"started": summary.get("created_at"), "ended": summary.get("updated_at")}
            found = {"id": info.get("id"), "directory": info.get("cwd"), **times}
            self._is_sub_agents = str(summary.get("session_kind")).startswith("subagent")
        except (OSError, ValueError, AttributeError, RecursionError):
            self._damaged += 1
        else:
            self._facts |= {fact: text for fact, text in found.items() if isinstance(text, str)}

    def _pieces(self) -> Iterator[Piece]:
        lines, known, format = 0, 0, FORMATS[self._source]()
        for line in self._lines():
            if not line.removeprefix(b"\xef\xbb\xbf").strip():
                continue
            lines += 1
            try:
                pieces = list(format.pieces(json.loads(line.decode("utf-8-sig"))))
            except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
                self._damaged += 1
                continue
            known += bool(pieces)
            yield from map(_as_agents, pieces) if self._is_sub_agents else pieces
        if lines and not known:
            raise SourceError(
                f"{self._path} is no {self._source} transcript: of its {lines} lines, "
                f"{self._damaged} are not UTF-8 JSON objects, and none is a known record"
            )

    def _lines(self) -> Iterator[bytes]:
        with self._open() as file:
            while line := file.readline(MAX_LINE):
                yield line  # cut short, it won't parse
                while len(line) == MAX_LINE and not line.endswith(b"\n"):
                    line = file.readline(MAX_LINE)

    @contextlib.contextmanager
    def _open(self) -> Generator[BinaryIO]:
        try:
            with self._path.open("rb") as file:
                if self._path.suffix != ".zst":
                    yield file
                    return
                try:
                    import zstandard
                except ImportError:
                    raise SourceError(
                        f"{self._path} needs: pip install 'tickwright[zstd]'"
                    ) from None
                try:
                    frames = zstandard.ZstdDecompressor().stream_reader(
                        file, read_across_frames=True
                    )
                    yield io.BufferedReader(frames)  # pyright: ignore
                except zstandard.ZstdError as error:
                    raise SourceError(f"{self._path} is damaged: {error}") from error
        except OSError as error:
            raise SourceError(f"{self._path} can't be read: {error.strerror}") from error
