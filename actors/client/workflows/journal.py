"""What a workflow's journal says, read from its first entry on.

An entry is a JSON array of its kind and a mapping. One may be stored twice, as after a write that
got no answer, and a workflow reads its own again. So a repeat changes nothing.
"""

import json
from enum import StrEnum
from typing import Any, NamedTuple

import attrs

from ....messages import InvalidValue
from ....stores.contract import text

_as_json = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode


class Kind(StrEnum):
    BEGAN = "began"  # a wait, with its `span`; or a gather, with its `size` and a `token`
    DONE = "done"  # with a `result`, or the `signal` that was received
    FAILED = "failed"  # an attempt. Without `retry_in`, it was the last.
    TIMED_OUT = "timed_out"
    SIGNAL = "signal"
    STARTING = "starting"  # the next children of a gather, by their queues
    STARTED = "started"  # all of them
    CHILD = "child"  # has ended
    ESCAPED = "escaped"  # a step's failure has ended the task
    RETRIED = "retried"  # so that step begins anew
    RESTARTED = "restarted"  # all do


_KINDS = frozenset(Kind)


class Way(StrEnum):
    """The call of the context that has made a step."""

    STEP = "step"
    SLEEP = "sleep"
    RECEIVE = "receive"
    GATHER = "gather"


class Slot(NamedTuple):
    """What a step is found by."""

    way: Way
    name: str
    nth: int


class NewerEntry(InvalidValue):
    """Only a later version of Tickwright can read it."""


class Sent(NamedTuple):
    at: int
    value: Any


class Child(NamedTuple):
    """How it has ended. With no `error`, it is done."""

    result: Any
    error: str | None


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Round:
    """The children that a gather has started at one time. A slot is an index of `indices`."""

    token: str
    indices: list[int]  # of their calls
    queues: list[str] = attrs.Factory(list[str])  # of those that may have been started
    last_starting: int = 0  # the slot at which the last of those steps began
    is_started: bool = False


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Step:
    started_at: int
    ended_at: int | None = None
    result: Any = None
    error: str | None = None  # the last
    error_type: str = ""
    traceback: str | None = None
    attempts: int = 0
    due_at: int | None = None  # the end of its wait or its backoff
    size: int = 0  # of a gather
    round: Round | None = None
    children: dict[int, Child] = attrs.Factory(dict[int, Child])  # by the indices of their calls

    @property
    def has_failed(self) -> bool:
        return self.ended_at is not None and self.error is not None


class Escape(NamedTuple):
    slot: Slot
    is_followed: bool  # by later steps, such as a compensation


def entry(kind: Kind, slot: Slot | None = None, /, **fields: Any) -> str:
    given = {name: value for name, value in fields.items() if value is not None}
    return _as_json((kind, given | {"of": slot} if slot else given))


class Journal:
    def __init__(self) -> None:
        self.steps: dict[Slot, Step] = {}
        self.escape: Escape | None = None
        self.retries = 0
        self._sent: dict[str, dict[str, Sent]] = {}  # by name and id
        self._unread: dict[str, dict[str, Sent]] = {}
        self._rounds: dict[str, tuple[Step, Round]] = {}  # by token

    def unread_signals(self) -> list[tuple[str, str, Sent]]:
        found = ((name, *each) for name, its in self._unread.items() for each in its.items())
        return sorted(found, key=lambda each: each[2].at)

    def next_signal(self, slot: Slot) -> str | None:
        """The id of the one that this wait gets, if that has come in time."""
        due_at = self.steps[slot].due_at
        id, sent = next(iter(self._unread.get(slot.name, {}).items()), (None, None))
        return id if sent and (due_at is None or sent.at <= due_at) else None

    def read(self, at: int, stored: str) -> None:
        """Raises `InvalidValue`."""
        try:
            kind, fields = text.load(stored)
            if kind not in _KINDS:
                raise NewerEntry(
                    f"its journal has an entry of the kind {kind!r}: upgrade Tickwright"
                )
            if "of" in fields:
                way, name, nth = fields["of"]
                self._read_of_step(Kind(kind), Slot(Way(way), name, nth), at, fields)
            else:
                self._read_of_task(Kind(kind), at, fields)
        except NewerEntry:
            raise
        except (ValueError, TypeError, LookupError) as error:
            raise InvalidValue(f"an entry of its journal is damaged: {error!r}") from None

    def note_done(self, slot: Slot, started_at: int, at: int, result: Any) -> None:
        """As to `read` that entry, for which a step would wait noticeably."""
        attempts = 1 + (step.attempts if (step := self.steps.get(slot)) else 0)
        self.steps[slot] = Step(
            step.started_at if step else started_at, at, result, attempts=attempts
        )

    def _read_of_step(self, kind: Kind, slot: Slot, at: int, fields: dict[str, Any]) -> None:
        if kind is Kind.ESCAPED:
            self.escape = Escape(slot, fields["is_followed"])
            return
        if kind is Kind.RETRIED:
            return self._begin_anew(slot)
        if (step := self.steps.get(slot)) is None:
            step = self.steps[slot] = Step(at - fields.get("took", 0))
        if step.ended_at is not None:
            return
        match kind:
            case Kind.BEGAN if slot.way is Way.GATHER:
                self._begin_round(step, fields["size"], fields["token"], at)
            case Kind.BEGAN if step.due_at is None and "span" in fields:
                step.due_at = at + fields["span"]
            case Kind.DONE:
                step.ended_at, step.result, step.error = at, fields.get("result"), None
                step.attempts += 1
                if "signal" in fields:
                    step.result = self._unread[slot.name].pop(fields["signal"]).value
            case Kind.FAILED if fields["attempt"] > step.attempts:
                step.attempts, step.traceback = fields["attempt"], fields.get("traceback")
                step.error, step.error_type = fields["error"], fields["error_type"]
                step.due_at = at + fields.get("retry_in", 0)
                step.ended_at = None if "retry_in" in fields else at
            case Kind.TIMED_OUT if self.next_signal(slot) is None:  # or else the signal wins
                step.ended_at, step.error = at, "no signal came in time"
            case _:
                pass

    def _read_of_task(self, kind: Kind, at: int, fields: dict[str, Any]) -> None:
        if kind is Kind.SIGNAL:
            name, id = fields["name"], fields["id"]
            if id not in (sent := self._sent.setdefault(name, {})):
                sent[id] = self._unread.setdefault(name, {})[id] = Sent(at, fields.get("value"))
        elif kind is Kind.RESTARTED:
            self.steps.clear()
            self._rounds.clear()
            self.escape = None
            self._unread = {name: dict(sent) for name, sent in self._sent.items()}
            self.retries += 1
        elif found := self._rounds.get(str(fields["token"])):
            self._read_of_round(kind, *found, at, fields)

    def _read_of_round(
        self, kind: Kind, step: Step, round: Round, at: int, fields: dict[str, Any]
    ) -> None:
        if kind is Kind.STARTING and fields["first"] == len(round.queues):
            round.last_starting = len(round.queues)
            round.queues += (queue for queue, count in fields["queues"] for _ in range(count))
        elif kind is Kind.STARTED:
            round.is_started = True
        elif kind is Kind.CHILD:
            child = Child(fields.get("result"), fields.get("error"))
            step.children.setdefault(round.indices[int(fields["slot"])], child)
            self._end_if_whole(step, at)

    def _begin_round(self, step: Step, size: int, token: str, at: int) -> None:
        if step.round is None:
            step.size = size
            step.round = Round(token, [n for n in range(size) if n not in step.children])
            self._rounds[token] = step, step.round
            self._end_if_whole(step, at)

    def _end_if_whole(self, step: Step, at: int) -> None:
        if step.ended_at is None and len(step.children) == step.size:
            errors = (step.children[index].error for index in range(step.size))
            step.ended_at, step.error = at, next(filter(None, errors), None)

    def _begin_anew(self, slot: Slot) -> None:
        """A gather keeps the children that are done."""
        self.escape, self.retries = None, self.retries + 1
        if (old := self.steps.pop(slot, None)) and old.round:
            del self._rounds[old.round.token]
            done = {index: child for index, child in old.children.items() if child.error is None}
            self.steps[slot] = Step(old.started_at, children=done)
