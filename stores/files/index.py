"""An archive folder's full-text index, which can be made again from its files."""

import contextlib
import os
import re
import sqlite3
from collections.abc import Iterable
from pathlib import Path

from ...messages import DestinationUnavailable, SearchHit, SourceError, checks
from ..paths import absolute
from .markdown import ArchiveFile, Section, clean

FORMAT = 1
_TURNS = 1 << 32  # a turn's rowid is its conversation's number times this, plus its place
_SCHEMA = (
    "CREATE TABLE conversations (number INTEGER PRIMARY KEY AUTOINCREMENT,"
    " source TEXT NOT NULL, id TEXT NOT NULL, started TEXT, ended TEXT, turns INTEGER,"
    " origin TEXT, UNIQUE (source, id))",  # `origin` is a hash of the transcript's path
    "CREATE VIRTUAL TABLE turns USING fts5(text)",
    f"PRAGMA user_version = {FORMAT}",
)
# How each archive's file looked when its turns were indexed.
_FILES = "CREATE TABLE IF NOT EXISTS files (number INTEGER PRIMARY KEY, stamp TEXT NOT NULL)"
_SEARCH = f"""
SELECT number, source, started, best FROM conversations JOIN (
    SELECT turn / {_TURNS} AS number, turn AS best, min(score) AS score
    FROM (SELECT rowid AS turn, rank AS score FROM turns WHERE turns MATCH ? {{}}) GROUP BY 1
) USING (number) ORDER BY score, number LIMIT ?
"""
_SNIPPET = "SELECT snippet(turns, 0, char(2), char(3), '…', 24) FROM turns(?) WHERE rowid = ?"
_MARKS = re.compile("[\2\3]")
# The index knows only letters and digits, and these signs make another word of them: c++, f#.
_WITH_SIGNS = re.compile(r"([^\W_]+)([+#]+)(?![^\W_])")


def path_of(folder: Path, number: int) -> Path:
    return folder / f"{number:06}.md"


def open_index(folder: Path, *, mend: bool = False) -> sqlite3.Connection:
    """With `mend`, it first takes in which archives were deleted or edited."""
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
        index.execute(_FILES)
        has_removed = mend and _follow_files(index, folder)
        index.execute("COMMIT")
        if has_removed:
            index.execute("VACUUM")  # or the text would stay in the file's free pages
    except BaseException:
        index.close()
        raise
    return index


def mend_index(folder: Path) -> None:
    """Make the index say what the archives say, or build it again if it is lost."""
    if (folder / "index.db").exists() or any(folder.glob("*.md")):
        open_index(folder, mend=True).close()


def note_indexed(index: sqlite3.Connection, number: int, path: Path) -> None:
    index.execute("REPLACE INTO files VALUES (?, ?)", (number, _stamp_of(path)))


def index_sections(index: sqlite3.Connection, number: int, sections: Iterable[Section]) -> None:
    first = number * _TURNS
    index.execute("DELETE FROM turns WHERE rowid >= ? AND rowid < ?", (first, first + _TURNS))
    rows = ((rowid, section.body) for rowid, section in enumerate(sections, first))
    index.executemany("INSERT INTO turns (rowid, text) VALUES (?, ?)", rows)


def search_archive(
    folder: str | os.PathLike[str], words: str, *, limit: int = 10
) -> list[SearchHit]:
    """Up to `limit` conversations that have a turn with all the `words`, best first.

    No sign is an operator. Raises `SourceError` if `folder` is no archive of `Transcripts`.
    """
    index, typed = Path(absolute(folder), "index.db"), clean(checks.instance("words", words, str))
    if not index.is_file():
        raise SourceError(f"{folder} is no archive: it has no index.db")
    query = " ".join('"{}"'.format(word.replace('"', '""')) for word in typed.split()) or '""'
    signed = set(_WITH_SIGNS.findall(typed.casefold()))

    def has_signs(text: str) -> bool:
        return all(
            re.search(rf"(?<![^\W_]){re.escape(word + signs)}", text.casefold())
            for word, signs in signed
        )

    hits: list[SearchHit] = []
    try:
        if os.access(index, os.W_OK):
            mend_index(index.parent)
        with contextlib.closing(
            sqlite3.connect(f"{index.as_uri()}?mode=rw", timeout=30, uri=True)
        ) as file:
            _check_format(file, folder)
            file.create_function("has_signs", 1, has_signs)
            search = _SEARCH.format("AND has_signs(text)" if signed else "")
            for number, source, started, turn in file.execute(
                search, (query, checks.whole("limit", limit))
            ):
                marked = " ".join(file.execute(_SNIPPET, (query, turn)).fetchone()[0].split())
                for word, signs in signed:
                    after = f"(?i)(\2{re.escape(word)})\3{re.escape(signs)}"
                    marked = re.sub(after, rf"\1{signs}\003", marked)
                spans = enumerate(re.finditer("\2(.*?)\3", marked))
                matches = tuple((m.start() - 2 * n, m.end() - 2 * n - 2) for n, m in spans)
                path = path_of(Path(folder).expanduser(), number)
                if path.exists():  # an index that we can't write may be behind
                    snippet = _MARKS.sub("", marked)
                    hits.append(SearchHit(number, path, source, started, snippet, matches))
    except (sqlite3.Error, OSError) as error:
        raise SourceError(f"{index} can't be searched: {error}") from error
    return hits


def _stamp_of(path: Path) -> str:
    """Empty if there is no such file."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def _follow_files(index: sqlite3.Connection, folder: Path) -> bool:
    """Returns whether any archive had changed. A deleted conversation keeps its number."""
    known = "SELECT number, stamp FROM conversations LEFT JOIN files USING (number)"
    changed = [
        number
        for number, stamp in index.execute(known).fetchall()
        if stamp != _stamp_of(path_of(folder, number))
    ]
    for number in changed:
        note_indexed(index, number, path := path_of(folder, number))
        index_sections(index, number, ArchiveFile(path).sections() if path.exists() else ())
    if changed:  # until then, the words of a deleted turn are only marked as gone
        index.execute("INSERT INTO turns (turns) VALUES ('rebuild')")
    return bool(changed)


def _index_again(index: sqlite3.Connection, folder: Path) -> None:
    """Without this, a lost index would give out the numbers of existing archives."""
    for path in sorted(folder.glob("*.md")):
        if re.fullmatch("[0-9]{6,9}", path.stem):
            file, number = ArchiveFile(path), int(path.stem)
            source, id = (str(file.front.get(name, path.stem)) for name in ("source", "id"))
            started = file.front.get("started")
            index.execute(
                "INSERT OR IGNORE INTO conversations VALUES (?, ?, ?, ?, NULL, NULL, NULL)",
                (number, clean(source), clean(id), started and clean(str(started))),
            )
            index_sections(index, number, file.sections())


def _check_format(index: sqlite3.Connection, folder: object) -> None:
    ((found,),) = index.execute("PRAGMA user_version").fetchall()
    if found != FORMAT:
        raise DestinationUnavailable(
            f"the archive {folder} has format {found}, and this Tickwright reads format {FORMAT}"
        )
