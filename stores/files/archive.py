"""Writes a transcript's numbered archive. What was once archived stays."""

import contextlib
import hashlib
import json
import os
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from ...messages import Conversation, DestinationUnavailable, Transcript
from .index import FORMAT, index_sections, note_indexed, open_index, path_of
from .markdown import ArchiveFile, Section, clean, front_matter
from .merging import Outline, merged
from .reading import Reader


class _Spool:
    """Sections wait on disk, as a transcript may be larger than memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def add(self, sections: Iterable[Section]) -> list[Outline]:
        outlines: list[Outline] = []
        for section in sections:
            outlines.append(Outline.of(section, self._file.seek(0, os.SEEK_END)))
            self._file.write(json.dumps(section).encode() + b"\n")
        return outlines

    def sections(self, outlines: Iterable[Outline]) -> Iterator[Section]:
        for outline in outlines:
            self._file.seek(outline.ref)
            yield Section(*json.loads(self._file.readline()))


def archive(folder: Path, path: Path, source: str) -> Conversation | None:
    """Write or update it. None if the person said nothing in it, or it is an old copy."""
    reader = Reader(path, source)
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            spool = _Spool(file)
            current = spool.add(map(Section.of, reader.speeches()))
            if not any(outline.role in ("user", "shell") for outline in current):
                return None
            facts = reader.facts()
            with contextlib.closing(open_index(folder)) as index:
                return _write(index, folder, path, facts, spool, current)
    except (OSError, sqlite3.Error) as error:
        raise DestinationUnavailable(f"the archive {folder} can't be written: {error}") from error


def _write(
    index: sqlite3.Connection,
    folder: Path,
    transcript: Path,
    facts: Transcript,
    spool: _Spool,
    current: Sequence[Outline],
) -> Conversation | None:
    """The number is committed first, so that after a crash the same file is written again."""
    identity = (facts.source, clean(facts.id))
    find = "SELECT number, origin FROM conversations WHERE source = ? AND id = ?"
    index.execute(
        f"INSERT INTO conversations (source, id) SELECT ?, ? WHERE NOT EXISTS ({find})",
        identity * 2,
    )
    index.execute("BEGIN IMMEDIATE")  # it also keeps other processes from this file and its draft
    ((number, last_origin),) = index.execute(find, identity).fetchall()
    path, origin = path_of(folder, number), hashlib.sha256(os.fsencode(transcript)).hexdigest()[:16]
    old = ArchiveFile(path) if path.exists() else None
    if old and old.front.get("format", FORMAT) != FORMAT:
        raise DestinationUnavailable(
            f"{path} has format {old.front['format']}, and this Tickwright reads format {FORMAT}"
        )
    archived = spool.add(old.sections() if old else ())
    outlines = merged(archived, current)
    if last_origin not in (None, origin) and len(current) < len(outlines) == len(archived):
        return None
    front = _front(number, facts, outlines, old.front if old else {})
    index.execute(
        "UPDATE conversations SET started = ?, ended = ?, turns = ?, origin = ? WHERE number = ?",
        (front["started"], front["ended"] or "", front["turns"], origin, number),
    )
    index_sections(index, number, spool.sections(outlines))
    draft = folder / ".draft"
    with open(draft, "w", encoding="utf-8", newline="\n", opener=_private) as file:
        file.write(front_matter(front))
        for section in spool.sections(outlines):
            file.write(f"\n{section.heading}\n\n{section.body}\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    note_indexed(index, number, path)
    index.execute("COMMIT")
    return Conversation(number, path, transcript, facts.source, facts.id, front["turns"])


def _front(
    number: int, facts: Transcript, outlines: Sequence[Outline], before: dict[str, Any]
) -> dict[str, Any]:
    def times(*given: object) -> list[str]:
        return [clean(time) for time in given if isinstance(time, str)]

    turns = sum(outline.role in ("user", "assistant") for outline in outlines)
    front: dict[str, Any] = {
        "format": FORMAT,
        "number": number,
        "source": facts.source,
        "id": facts.id,
        "directory": facts.directory or before.get("directory"),
        "started": min(times(facts.started, before.get("started")), default=None),
        "ended": max(times(facts.ended, before.get("ended")), default=None),
        "turns": turns,
        "damaged_lines": facts.damaged_lines,
    }
    if turns < len(outlines):
        front["asides"] = len(outlines) - turns
    if any(outline.place is not None for outline in outlines):
        front["places"] = [outline.place for outline in outlines]
    return front


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
