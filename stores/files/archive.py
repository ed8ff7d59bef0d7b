"""Numbered Markdown archives, and their full-text index."""

import contextlib
import hashlib
import json
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterable
from pathlib import Path

from ...messages import (
    Conversation,
    DestinationUnavailable,
    SearchHit,
    SourceError,
    Transcript,
    checks,
)
from .reading import Reader

FORMAT = 1
_TURNS = 1 << 32  # a turn's rowid is its conversation's number times this, plus its place
_SCHEMA = (
    "CREATE TABLE conversations (number INTEGER PRIMARY KEY AUTOINCREMENT,"
    " source TEXT NOT NULL, id TEXT NOT NULL, started TEXT, ended TEXT, turns INTEGER,"
    " origin TEXT, UNIQUE (source, id))",  # `origin` is a hash of the transcript's path
    "CREATE VIRTUAL TABLE turns USING fts5(text)",
    f"PRAGMA user_version = {FORMAT}",
)
_SEARCH = f"""
SELECT number, source, started, best FROM conversations JOIN (
    SELECT turn / {_TURNS} AS number, turn AS best, min(score) AS score
    FROM (SELECT rowid AS turn, rank AS score FROM turns WHERE turns MATCH ?) GROUP BY 1
) USING (number) ORDER BY score LIMIT ?
"""
_HAS_MORE = """
SELECT 1 FROM conversations
WHERE source = ? AND id = ? AND origin != ? AND turns > ? AND ended >= ?
"""
_SNIPPET = "SELECT snippet(turns, 0, char(2), char(3), '…', 24) FROM turns(?) WHERE rowid = ?"
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def archive(folder: Path, path: Path, source: str) -> Conversation | None:
    """Write or update a transcript's archive. None if it has no prompt, or is an old copy."""
    reader, count, prompts = Reader(path, source), 0, 0
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        # The front matter needs the end of the transcript, so the turns wait on disk.
        with tempfile.TemporaryFile("w+", dir=folder) as spool:
            for turn in reader.turns():
                count, prompts = count + 1, prompts + (turn.role == "user")
                print(json.dumps([turn.role, turn.text, turn.tools]), file=spool)
            if not prompts:
                return None
            spool.seek(0)
            facts = reader.facts()
            with contextlib.closing(_open_index(folder)) as index:
                origin = hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
                identity, ended = (facts.source, _clean(facts.id)), _clean(facts.ended or "")
                if index.execute(_HAS_MORE, (*identity, origin, count, ended)).fetchall():
                    return None
                number = _write(index, folder, facts, count, origin, map(json.loads, spool))
    except (OSError, sqlite3.Error) as error:
        raise DestinationUnavailable(f"the archive {folder} can't be written: {error}") from error
    return Conversation(number, _path(folder, number), path, source, facts.id, count)


def mend_index(folder: Path) -> None:
    """Build the index again if it is lost, though no transcript may have changed."""
    if not (folder / "index.db").exists() and any(folder.glob("*.md")):
        _open_index(folder).close()


def search_archive(
    folder: str | os.PathLike[str], words: str, *, limit: int = 10
) -> list[SearchHit]:
    """The conversations that have a turn with all the words, best first. Punctuation is text."""
    index, checked = Path(folder).absolute() / "index.db", checks.instance("words", words, str)
    if not index.is_file():
        raise SourceError(f"{folder} is no archive: it has no index.db")
    query = (
        " ".join('"{}"'.format(word.replace('"', '""')) for word in _clean(checked).split()) or '""'
    )
    hits: list[SearchHit] = []
    try:
        with contextlib.closing(
            sqlite3.connect(f"{index.as_uri()}?mode=rw", timeout=30, uri=True)
        ) as file:
            _check_format(file, folder)
            for number, source, started, turn in file.execute(
                _SEARCH, (query, checks.whole("limit", limit))
            ):
                marked = " ".join(file.execute(_SNIPPET, (query, turn)).fetchone()[0].split())
                spans = enumerate(re.finditer("\2(.*?)\3", marked))
                matches = tuple((m.start() - 2 * n, m.end() - 2 * n - 2) for n, m in spans)
                path = _path(Path(folder), number)
                hits.append(
                    SearchHit(number, path, source, started, _CONTROL.sub("", marked), matches)
                )
    except sqlite3.Error as error:
        raise SourceError(f"{index} can't be searched: {error}") from error
    return hits


def _write(
    index: sqlite3.Connection,
    folder: Path,
    facts: Transcript,
    count: int,
    origin: str,
    turns: Iterable[tuple[str, str, list[str]]],
) -> int:
    """The number is committed first, so that after a crash the same file is written again."""
    identity = (facts.source, _clean(facts.id))
    find = "SELECT number FROM conversations WHERE source = ? AND id = ?"
    index.execute(
        f"INSERT INTO conversations (source, id) SELECT ?, ? WHERE NOT EXISTS ({find})",
        identity * 2,
    )
    ((number,),) = index.execute(find, identity).fetchall()
    front = {
        "format": FORMAT,
        "number": number,
        "source": facts.source,
        "id": identity[1],
        "directory": facts.directory,
        "started": facts.started,
        "ended": facts.ended,
        "turns": count,
        "damaged_lines": facts.damaged_lines,
    }
    index.execute("BEGIN IMMEDIATE")  # it also keeps other processes from this draft
    first = number * _TURNS
    index.execute("DELETE FROM turns WHERE rowid >= ? AND rowid < ?", (first, first + _TURNS))
    index.execute(
        "UPDATE conversations SET started = ?, ended = ?, turns = ?, origin = ? WHERE number = ?",
        (facts.started and _clean(facts.started), _clean(facts.ended or ""), count, origin, number),
    )
    draft = folder / ".draft"
    with open(draft, "w", encoding="utf-8", newline="\n", opener=_private) as file:
        fields = (
            f"{name}: {json.dumps(value, ensure_ascii=False)}\n" for name, value in front.items()
        )
        file.write(_clean(f"---\n{''.join(fields)}---\n"))
        for rowid, (role, text, tools) in enumerate(turns, first):
            calls = "".join(f"\n    tool: {call}" for call in tools)
            body = _clean(f"{text}\n{calls}").rstrip()
            file.write(f"\n## {role.title()}\n\n{body}\n")
            index.execute("INSERT INTO turns (rowid, text) VALUES (?, ?)", (rowid, body))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(_path(folder, number))
    index.execute("COMMIT")
    return number


def _open_index(folder: Path) -> sqlite3.Connection:
    path = folder / "index.db"
    with contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    index = sqlite3.connect(path, timeout=30, isolation_level=None)
    try:
        index.execute("BEGIN IMMEDIATE")
        if not index.execute("SELECT 1 FROM sqlite_master").fetchall():
            for statement in _SCHEMA:
                index.execute(statement)
            _index_again(index, folder)
        _check_format(index, folder)
        index.execute("COMMIT")
    except BaseException:
        index.close()
        raise
    return index


def _index_again(index: sqlite3.Connection, folder: Path) -> None:
    """Without this, a lost index would give out the numbers of existing archives."""
    for path in folder.glob("*.md"):
        if re.fullmatch("[0-9]{6,9}", path.stem):
            front, _, body = path.read_text("utf-8", "replace").partition("\n---\n")
            facts = dict(re.findall(r'^(source|id|started): (".*")$', front, re.MULTILINE))
            known = [
                json.loads(facts.get(name, f'"{path.stem}"'))
                for name in ("source", "id", "started")
            ]
            index.execute(
                "INSERT OR IGNORE INTO conversations VALUES (?, ?, ?, ?, NULL, NULL, NULL)",
                (int(path.stem), *known),
            )
            index.execute(
                "INSERT INTO turns (rowid, text) VALUES (?, ?)", (int(path.stem) * _TURNS, body)
            )


def _check_format(index: sqlite3.Connection, folder: object) -> None:
    ((found,),) = index.execute("PRAGMA user_version").fetchall()
    if found != FORMAT:
        raise DestinationUnavailable(
            f"the archive {folder} has format {found}, and this Tickwright reads format {FORMAT}"
        )


def _path(folder: Path, number: int) -> Path:
    return folder / f"{number:06}.md"


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _clean(text: str) -> str:
    """Without what a terminal would obey, or UTF-8 can't hold."""
    return _CONTROL.sub("\ufffd", text.replace("\r\n", "\n"))
