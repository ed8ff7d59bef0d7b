"""Joins what an archive has with what its transcript has now, so that no turn is lost or doubled.

A transcript usually grows at its end. But a tool may also compact it, or rewind it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .formats.pieces import Role, inside
from .markdown import Section, escaped
from .reading import Speech


class Outline(NamedTuple):
    """As much of a section as it takes to know it again. `ref` finds the section itself."""

    ref: int
    role: Role
    place: int | None
    paragraphs: frozenset[int]
    has_tools: bool
    heading: int  # as a paragraph of another section's text

    @classmethod
    def of(cls, section: Section, ref: int) -> "Outline":
        if section.role == "user" and section.text.startswith("<bash-input>"):  # an early archive's
            command = inside("bash-input", section.text) or ""
            section = Section.of(Speech("shell", command, (), None))
        paragraphs = frozenset(hash(part.strip()) for part in section.text.split("\n\n"))
        heading = hash(escaped(section.heading))
        return cls(ref, section.role, section.place, paragraphs, bool(section.tools), heading)

    def covers(self, other: "Outline") -> bool:
        """Whether this is that section, which may since have grown."""
        # An early archive has other agents' messages as the user's.
        same_role = self.role == other.role or (self.role, other.role) == ("agent", "user")
        same_place = None in (self.place, other.place) or self.place == other.place
        return same_role and same_place and other.paragraphs <= self.paragraphs

    def resembles(self, other: "Outline") -> bool:
        return self.covers(other) or other.covers(self)

    def quotes(self, other: "Outline") -> bool:
        """In an early archive, a heading in this one's text began a section of its own."""
        return other.heading in self.paragraphs and other.paragraphs <= self.paragraphs


def merged(archived: Sequence[Outline], current: Sequence[Outline]) -> list[Outline]:
    return list(current) if _has_all(current, archived) else _joined(archived, current)


def _has_all(current: Sequence[Outline], archived: Sequence[Outline]) -> bool:
    rest, last = iter(current), None
    for old in archived:
        if not (last and last.quotes(old)):
            last = next((new for new in rest if new.covers(old)), None)
            if last is None or last.has_tools < old.has_tools:
                return False
    return True


def _joined(archived: Sequence[Outline], current: Sequence[Outline]) -> list[Outline]:
    """The archived sections, and then those that follow on what the transcript has kept of them."""
    joined, start = list(archived), 0
    for index, new in enumerate(current):
        places = range(start, len(archived))
        found = next((at for at in places if _is_same(archived, at, current, index, start)), None)
        if found is None:
            # A new answer to an earlier prompt must not seem to answer the archive's last.
            prompts = [each for each in current[:index] if each.role == "user"]
            asked_since = any(old.role == "user" for old in archived[start:])
            again = prompts[-1:] if new.role == "assistant" and asked_since else []
            return [*joined, *again, *current[index:]]
        old, start = archived[found], found + 1
        if new.covers(old) and new.has_tools >= old.has_tools:
            joined[found] = new._replace(place=old.place if new.place is None else new.place)
    return joined


def _is_same(
    archived: Sequence[Outline], at: int, current: Sequence[Outline], index: int, start: int
) -> bool:
    """People repeat themselves, so the same words alone don't make the same turn."""
    old, new = archived[at], current[index]
    if not old.resembles(new):
        return False
    numbered = None not in (old.place, new.place)
    at_an_end = at + 1 == len(archived) or index + 1 == len(current)
    follows_a_match = index > 0 and all(each.role != "user" for each in archived[start:at])
    if numbered or follows_a_match or at_an_end or archived[at + 1].resembles(current[index + 1]):
        return True
    # A compacted transcript may begin with the last prompt, without the answer that it had.
    if index > 0 or new.role != "user" or current[1].role == "assistant":
        return False
    following = next((each for each in archived[at + 1 :] if each.role != "assistant"), None)
    return following is None or following.resembles(current[1])
