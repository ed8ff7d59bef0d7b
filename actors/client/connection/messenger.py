"""Asks between processes: how a message and its answer are written, and where answers arrive."""

import itertools
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import attrs

from .... import messages
from ....messages import (
    AskTimeout,
    InvalidType,
    InvalidValue,
    Refused,
    RemoteCall,
    SendToSpot,
    StoreError,
    TickwrightError,
    checks,
)
from ....messages.locks import new_lock
from ....messages.questions import result_type_of
from ....stores.contract import text
from ....stores.contract.wakeups import BoxFilled, Missed, WakeUp
from ....stores.migrations.contents import with_plain_headers
from ...runtime.execution.serial import SerialJob
from ...runtime.waiting.scheduler import Scheduler
from ...runtime.waiting.waits import Reply
from ..values.record_classes import is_record, members
from .calls import StoreCalls
from .remote_errors import describe_raised, raised_elsewhere
from .wakeups import WakeUps

if TYPE_CHECKING:
    from ..codec import Codec

log = logging.getLogger("tickwright")

MESSAGE_ID = "message_id"

_POLL = 0.25  # seconds, for an answer whose wake-up was missed
_FROM_SPOT = -1  # as the number of a letter, which nobody waits to have answered
_LARGE = 16 * text.MAX_PAYLOAD_BYTES  # for a captured spot, and for a task's result
_TIME = re.compile(r"([0-9]{1,18}) ")
_ERRORS = {
    kind.__name__: kind
    for kind in vars(messages).values()
    if isinstance(kind, type) and issubclass(kind, TickwrightError)
}


class Kind(StrEnum):
    # To a spot
    MESSAGE = "message"
    PING = "ping"  # answered once the spot has started
    STOP = "stop"
    OUTCOME = "outcome"  # of a task
    # To a node
    CONTROL = "control"
    FENCE = "fence"  # a tenant, which is being erased
    UNFENCE = "unfence"
    # To an asker
    ANSWER = "answer"
    RESULT = "result"  # of a `RemoteCall`, by its annotation
    REFUSED = "refused"
    OUR_ERROR = "ours"
    HANDLER_ERROR = "raised"
    # Damaged, or of a later release
    UNKNOWN = "damaged"

    @classmethod
    def _missing_(cls, value: object) -> "Kind":
        return cls.UNKNOWN


class Start(NamedTuple):
    """A spot to start should the addressee be stopping, as it is stored."""

    type: str
    state: str


class Envelope(NamedTuple):
    """`box` and `number` say where the answer goes. A tell has no box."""

    kind: Kind
    box: str
    number: int
    content: Any
    start: Start | None = None
    headers: Mapping[str, str] | None = None
    sent_at: int = 0  # of a letter, in microseconds since 1970 by its sender's clock
    message_id: str = ""  # its digest
    tenant: str = ""  # that its sender has named, or that of a spot that has sent it

    @classmethod
    def from_spot(
        cls, content: Any, start: Start | None, headers: Mapping[str, str], now: int, tenant: str
    ) -> "Envelope":
        return cls(Kind.MESSAGE, "", _FROM_SPOT, content, start, headers, now, tenant=tenant)

    @property
    def is_from_spot(self) -> bool:
        return self.number == _FROM_SPOT

    def dump(self, *, is_large: bool = False) -> str:
        fields: tuple[Any, ...] = self[:5] if self.start else self[:4]
        if self.message_id or self.tenant:
            rare = {MESSAGE_ID: self.message_id, "tenant": self.tenant}
            fields = (*self[:5], {name: value for name, value in rare.items() if value})
        body = json.dumps(fields, separators=(",", ":"))
        if len(body) > (most := _LARGE if is_large else text.MAX_PAYLOAD_BYTES):
            raise InvalidValue(f"the message is over {most >> 20} MiB as JSON")
        time = f"{self.sent_at} " if self.sent_at > 0 else ""
        return time + text.with_headers(body, None, self.headers)

    @classmethod
    def load(cls, body: str) -> "Envelope":
        try:
            sent_at, body = split_time(body)
            (kind, box, number, content, *rest), headers = text.load_content(
                with_plain_headers(body)
            )
            start = Start(str(rest[0][0]), str(rest[0][1])) if rest and rest[0] else None
            rare: dict[str, Any] = dict(rest[1]) if len(rest) > 1 else {}
            return cls(
                Kind(str(kind)),
                text.stored_name("box", box),
                int(number),
                content,
                start,
                headers,
                sent_at,
                str(rare.get(MESSAGE_ID, "")),
                str(rare.get("tenant", "")),
            )
        except (ValueError, TypeError, LookupError):
            return cls(Kind.UNKNOWN, "", 0, None)


def split_time(body: str) -> tuple[int, str]:
    """A letter begins with the time when it was sent. One that lacks it counts as the oldest."""
    time = _TIME.match(body)
    return (int(time[1]), body[time.end() :]) if time else (0, body)


class Messenger:
    """One for each system. Its box in the store takes answers and control messages."""

    def __init__(self, calls: StoreCalls, wakeups: WakeUps, scheduler: Scheduler) -> None:
        self.on_control: Callable[[Envelope], None] | None = None
        self._calls = calls
        self._wakeups = wakeups
        self._scheduler = scheduler
        self._classes: dict[str, type] | None = None  # None until any are listed
        self._codec: Codec | None = None
        self._numbers = itertools.count(1)
        self.reset()

    def reset(self) -> None:
        """Take a new box, as a forked child must."""
        self.box = self._scheduler.new_id(8)
        self._collecting = SerialJob("collecting answers", self._calls.background, self._collect)
        self._waiting: dict[int, Reply] = {}
        self._result_types: dict[int, Any] = {}  # of those that wait for a `RemoteCall`
        self._listening = False
        self._lock = new_lock()

    def collect(self) -> None:
        self._collecting.poke()
        self._calls.revive()

    def close(self) -> None:
        for reply in list(self._waiting.values()):
            reply.fail(messages.ActorStopped("this system stopped before the answer came"))

    def register(self, classes: Iterable[type]) -> None:
        with self._lock:
            self._classes = (self._classes or {}) | by_name(classes)
            # Now, as it imports files. For want of a descriptor, a message would be undecodable.
            self._codec = self._new_codec()

    @property
    def codec(self) -> "Codec":
        if self._codec is None:
            with self._lock:
                self._codec = self._codec or self._new_codec()
        return self._codec

    def _new_codec(self) -> "Codec":
        from ..codec import Codec

        ours = (getattr(messages, name) for name in messages.__all__)
        classes = [*filter(attrs.has, ours), *(self._classes or {}).values()]
        return Codec(classes, tag_any=self._classes is None)

    def pack(self, value: object) -> Any:
        codec = self.codec
        try:
            return codec.tag(value)
        except Exception as error:
            raise InvalidType(f"this can't cross nodes: {self.codec.explain(error)}") from error

    def pack_broadcast(self, value: object) -> str:
        packed = json.dumps(self.pack(value), separators=(",", ":"))
        if len(packed) > text.MAX_PAYLOAD_BYTES:
            raise InvalidValue("the value is over 1 MiB as JSON")
        return packed

    def unpack(self, data: Any) -> Any:
        codec = self.codec
        try:
            return codec.untag(data)
        except Exception as error:
            raise InvalidValue(f"it can't be decoded here: {self.codec.explain(error)}") from error

    def message_of(self, asked: Envelope) -> Any:
        """For a dead letter: the message, or its JSON if it can't be decoded here."""
        try:
            return self.unpack(asked.content)
        except InvalidValue:
            return asked._replace(sent_at=0).dump()

    def listen(self) -> None:
        with self._lock:
            listening, self._listening = self._listening, True
        if not listening:
            self._wakeups.listen(self._hear)

    def envelope(
        self, kind: Kind, content: Any, reply: Reply | None, message: object = None
    ) -> Envelope:
        """Its answer, when that comes, goes to `reply`. The `content` holds the `message`."""
        if reply is None:
            return Envelope(kind, "", 0, content)
        self.listen()
        number = next(self._numbers)
        self._waiting[number] = reply
        reply.watch(lambda: self._waiting.pop(number, None))
        if result_type := _result_type(message):
            self._result_types[number] = result_type
            reply.watch(lambda: self._result_types.pop(number, None))
        return Envelope(kind, self.box, number, content)

    async def wait(self, reply: Reply, timeout: float | None, whom: str) -> Any:
        now, answered = self._scheduler.monotonic, self._scheduler.answered
        deadline = now() + (checks.MAX_SECONDS if timeout is None else timeout)
        while not await answered(reply, min(deadline - now(), _POLL)):
            if self._calls.closed:
                raise messages.ActorStopped(f"this system stopped before {whom} answered")
            if now() >= deadline:
                raise AskTimeout(f"{whom} did not answer in {timeout} s")
            self.collect()
        return reply.result()

    def asker(self, asked: Envelope) -> Reply | None:
        """The one who waits, if the ask is this system's own."""
        return self._waiting.get(asked.number) if asked.box == self.box else None

    def answer_for(
        self, message: object, result: object, error: BaseException | None, *, by_handler: bool
    ) -> Envelope:
        """Raises if the `result` can't cross nodes. One that is an `Envelope` was made before."""
        if isinstance(error, Refused):
            return Envelope(Kind.REFUSED, "", 0, self.pack([error.reason, error.data]))
        if error is not None:
            ours = not by_handler and _ERRORS.get(type(error).__name__) is type(error)
            kind = Kind.OUR_ERROR if ours else Kind.HANDLER_ERROR
            return Envelope(kind, "", 0, describe_raised(error))
        if type(result) is Envelope:
            return result
        if result_type := _result_type(message):
            return Envelope(Kind.RESULT, "", 0, result_type.encode(result))
        return Envelope(Kind.ANSWER, "", 0, self.pack(result))

    def answer(
        self, asked: Envelope, outcome: Reply, *, by_handler: bool, message: object = None
    ) -> str | None:
        """What to send to the asker's box. None if the asker is here, and has been answered."""
        error = outcome.error
        try:
            result = outcome.result() if error is None else None
            answer = self.answer_for(message, result, error, by_handler=by_handler)
            answer = answer._replace(number=asked.number)
            body = answer.dump(is_large=asked.kind is Kind.CONTROL)
        except TickwrightError as problem:
            answer = failure_of(problem)._replace(number=asked.number)
            body = answer.dump()
        if asked.box != self.box:
            return body
        if asker := self.asker(asked):
            asker.fail(error) if error else self._resolve(asker, answer)
        return None

    def _hear(self, wakeup: WakeUp) -> None:
        if type(wakeup) is Missed or (type(wakeup) is BoxFilled and wakeup.box == self.box):
            self.collect()

    def _collect(self) -> None:
        try:
            bodies, more = self._calls.store.nodes.receive(self.box)
        except StoreError as error:  # askers poll, and meet their timeouts
            return log.info("answers can't be collected: %s", error)
        if more:
            self.collect()
        for envelope in map(Envelope.load, bodies):
            if envelope.kind in (Kind.CONTROL, Kind.FENCE, Kind.UNFENCE) and self.on_control:
                self.on_control(envelope)
            elif reply := self._waiting.get(envelope.number):
                self._resolve(reply, envelope)

    def _resolve(self, reply: Reply, answer: Envelope) -> None:
        try:
            if answer.kind is Kind.ANSWER:
                reply.answer(self.unpack(answer.content))
            elif answer.kind is Kind.RESULT:
                known = self._result_types.get(answer.number)
                reply.answer(known.decode(answer.content) if known else answer.content)
            elif answer.kind is Kind.REFUSED:
                reply.fail(Refused(*self.unpack(answer.content)))
            elif answer.kind is Kind.OUR_ERROR and answer.content[0] in _ERRORS:
                reply.fail(_ERRORS[answer.content[0]](answer.content[1]))
            else:
                reply.fail(raised_elsewhere(*answer.content))
        except Exception as error:
            reply.fail(error)


def failure_of(problem: TickwrightError) -> Envelope:
    """In place of an answer that can't cross nodes."""
    return Envelope(Kind.HANDLER_ERROR, "", 0, describe_raised(problem))


def _result_type(message: Any) -> Any:
    call = message.message if type(message) is SendToSpot else message
    return result_type_of(cast("Any", call)) if type(call) is RemoteCall else None


def by_name(classes: Iterable[Any]) -> dict[str, type]:
    """A union stands for its members."""
    named: dict[str, type] = {}
    for kind in (member for each in classes for member in members(each)):
        if not is_record(checks.instance("each of messages", kind, type)):
            raise InvalidType(
                "messages must be attrs classes, dataclasses or pydantic models, "
                f"and {kind.__name__} is none"
            )
        if named.setdefault(kind.__name__, kind) is not kind:
            raise InvalidValue(f"two classes in messages are named {kind.__name__!r}")
    return named
