"""Whatever our parsers are given, they return a value or raise an error of our own."""

import contextlib
import json

import attrs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transcript_records import RECORDS

from tickwright.actors import ActorSystem, Spot, SpotHost, every
from tickwright.cli.common import duration
from tickwright.messages import (
    CaptureSpot,
    RestoreSpot,
    SpotState,
    StartSpot,
    StopSpot,
    TickwrightError,
)
from tickwright.stores import read_transcript

quick = settings(
    max_examples=250,
    derandomize=True,
    database=None,
    deadline=2000,
    suppress_health_check=list(HealthCheck),
)
ODD = [
    10**30,
    -(10**30),
    2**53,
    "\ud800",
    "\0",
    "\t",
    "9999-12-31T23:59:59-23:00",
    {"$tuple": 1},
    {"$class": []},
]
LEAVES = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(ODD)
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)


@st.composite
def mutated(draw, value):
    """`value`, with one part of it replaced or removed."""
    if not value or not isinstance(value, dict | list) or draw(st.integers(0, 15)) == 15:
        return draw(VALUES)
    copy = value.copy()
    key = draw(st.sampled_from(list(copy) if isinstance(copy, dict) else range(len(copy))))
    if draw(st.integers(0, 9)) == 9:
        del copy[key]
    else:
        copy[key] = draw(mutated(copy[key]))
    return copy


def texts(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=8).map("".join)


@attrs.define
class Room(Spot):
    score: int = 0
    things: list = attrs.Factory(lambda: [(1, b"x")])

    def on_start(self):
        self.timers.after("once", 5, self.step)
        self.timers.add("added", 2, self.step)

    @every(1)
    def step(self, tick):
        pass


@pytest.fixture
def state(system):
    host = system.spawn(SpotHost([Room]), name="rooms")
    host.ask(StartSpot("source", Room()))
    return json.loads(host.ask(CaptureSpot("source")).to_json()) | {"id": "copy"}


@quick
@given(st.data(), st.booleans())
def test_captured_state(system, state, data, redefine):
    host = system.lookup("rooms")
    with contextlib.suppress(TickwrightError):
        restored = SpotState.from_json(json.dumps(data.draw(mutated(state))))
        host.ask(RestoreSpot(restored, redefine=redefine))
        host.ask(StopSpot(restored.id))
    assert system.stats()["rooms"].restarts == 0
    assert system.stats()["rooms"].details["spots"] == 1


@quick
@given(
    st.sampled_from(["sqlite://", "redis://", "rediss+cluster://", "redis+sentinel://", "unix://"]),
    texts(*"/:@,?&=#[]%", "127.0.0.1", "1", "shards=", "timeout=", "db=", "nan", "\ud800", "²"),
)
def test_store_urls(scheme, rest):
    try:
        ActorSystem(scheme + rest)  # it connects to nothing until it is used
    except TickwrightError as error:
        assert isinstance(error, ValueError) and len(str(error)) > 20


@quick
@given(texts(*"smhdw. -", "ms", "1", "9" * 400, "٣", "nan", "1e9"))
def test_durations(text):
    with contextlib.suppress(TickwrightError):
        assert 0 <= duration("--delay", text) < float("inf")


WHEN = "2040-01-01T00:00:00Z"
EXPORT = [
    {"type": "tickwright", "format": 1},
    {
        "type": "timer",
        "queue": "q",
        "key": "k",
        "due_at": WHEN,
        "every": 1,
        "cron": None,
        "payload": 1,
    },
    {"type": "timer", "queue": "q", "key": "c", "due_at": WHEN, "cron": "@daily", "tz": "UTC"},
    {"type": "entry", "queue": "q", "key": "k", "due_at": WHEN, "id": "a", "seq": 1, "priority": 1},
    {
        "type": "dead",
        "queue": "q",
        "key": "k",
        "due_at": WHEN,
        "died_at": WHEN,
        "attempts": 1,
        "error": "e",
        "damaged": "x",
    },
    {"type": "spot", "id": "s", "spot_type": "Room", "epoch": 1, "state": "{}", "letters": ["[]"]},
    {"type": "record", "space": "ttl::x", "name": "n", "value": "v"},
]


@quick
@given(mutated(EXPORT))
def test_exports(tmp_path, lines):
    path = tmp_path / "export.jsonl"
    path.write_text("\n".join(map(json.dumps, lines if isinstance(lines, list) else [lines])))
    with ActorSystem("sqlite:///:memory:") as system:
        try:
            counts = system.transfer.load(path)
        except TickwrightError as error:
            assert "export.jsonl" in str(error)
        else:
            assert system.transfer.export(path) == counts


@quick
@given(st.data(), st.sampled_from(list(RECORDS)), st.binary(max_size=5))
def test_transcripts(tmp_path, data, tool, noise):
    records = data.draw(mutated(RECORDS[tool]))
    lines = map(json.dumps, records if isinstance(records, list) else [records])
    (path := tmp_path / "t.jsonl").write_bytes("\n".join(lines).encode() + noise)
    with contextlib.suppress(TickwrightError):
        assert all(
            turn.text and turn.role in ("user", "assistant")
            for turn in read_transcript(path, tool).turns
        )
