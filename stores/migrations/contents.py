"""How formats 1 and 2 wrote tasks and letters.

A task was one body: its id, kind, seq and payload, joined by tabs. A fired timer's had no id.
Headers were white space behind the payload, with four characters for each byte of their JSON.
"""

import json
from typing import Any

from ..contract.backlog import NewTask
from ..contract.notes import Attempt
from ..contract.text import escape, unescape

_SPACE = " \t\n\r"
_AS_DIGITS = str.maketrans(_SPACE, "0123")
_DJANGO_RUNS = "\nRuns: "


def with_plain_headers(content: str) -> str:
    """Any that is in today's form, or is damaged, stays as it is."""
    if content[-1:] > " ":
        return content
    payload = content.rstrip(_SPACE)
    space = content[len(payload) :]
    try:
        headers = int(space.translate(_AS_DIGITS), 4).to_bytes(len(space) // 4).decode("ascii")
    except (ValueError, OverflowError):
        return content
    return f"{payload}\t{headers}" if headers[:1] + headers[-1:] == "{}" else content


def id_and_content(body: str, new_id: str) -> tuple[str, str]:
    """A fired timer's task gets the `new_id`, as does one whose id is damaged."""
    id, has_id, content = body.partition("\t")
    if not (has_id and escape(unescape_or_none(id) or "") == id):
        return new_id, f"\n{body}"  # damaged, so that it won't decode
    return id or new_id, with_plain_headers(content)


def unescape_or_none(stored: str) -> str | None:
    try:
        return unescape(stored)
    except ValueError:
        return None


def failed_attempt(stored_error: str, at: int) -> Attempt:
    """Its words and its traceback were escaped, and joined by a tab."""
    words, _, traceback = (unescape_or_none(part) or part for part in stored_error.partition("\t"))
    return Attempt("", at, at, words, traceback or None)


def new_task(queue: str, key: str, priority: int, body: str, unique: str | None) -> NewTask:
    """From the fields of a published task in a spot's checkpoint of version 1."""
    return NewTask(queue, key, priority, *id_and_content(body, "damaged"), unique is not None)


def split_django_runs(traceback: str) -> tuple[str, Any]:
    """A dead letter kept no progress, so a Django task's runs were its traceback's last line."""
    before, found, runs = traceback.rstrip().rpartition(_DJANGO_RUNS)
    try:
        return (before, json.loads(runs)) if found and runs.startswith("[[") else (traceback, None)
    except ValueError:
        return traceback, None
