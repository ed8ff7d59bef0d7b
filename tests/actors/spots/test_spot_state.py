"""A spot's state comes back the same, or is refused by name."""

import collections
import dataclasses
from datetime import datetime
from zoneinfo import ZoneInfo

import attrs
import pydantic
import pytest
from pydantic.alias_generators import to_camel

from tickwright.actors import Spot, SpotHost
from tickwright.messages import (
    CaptureSpot,
    RelocationError,
    RestoreSpot,
    SendToSpot,
    SpotState,
    StartSpot,
)

BERLIN = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1)
PYDANTIC = tuple(map(int, pydantic.VERSION.split(".")[:2]))


class Visit(pydantic.BaseModel):
    when: datetime
    last: collections.deque[int]
    by_user: dict[str, list[int]] = pydantic.Field(
        default_factory=lambda: collections.defaultdict(list)
    )
    email: str | None = None


class Visits(pydantic.BaseModel):
    all: list[Visit]


class Camel(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(alias_generator=to_camel)
    user_id: int


class Written(pydantic.BaseModel):
    user_id: int = pydantic.Field(serialization_alias="userId")


class Read(pydantic.BaseModel):
    user_id: int = pydantic.Field(validation_alias="userId")


class Login(pydantic.BaseModel):
    key: pydantic.SecretStr


def holder(hint):
    members = {"on_message": lambda self, _: self.it}
    base = type("Base", (Spot,), members)
    return attrs.make_class("Holder", {"it": attrs.field(type=hint)}, bases=(base,))


@pytest.fixture
def moved(system):
    def moved(hint, value):
        spot = holder(hint)
        source, target = (system.spawn(SpotHost([spot]), name=name) for name in "ab")
        source.ask(StartSpot("s", spot(value)))
        target.ask(RestoreSpot(SpotState.from_json(source.ask(CaptureSpot("s")).to_json())))
        return target.ask(SendToSpot("s", None))

    return moved


def test_a_model_keeps_its_zone_its_maxlen_its_factory_and_what_is_unset(moved):
    visit = Visit(when=BERLIN, last=collections.deque([1], maxlen=2))
    (after,) = moved(Visits, Visits(all=[visit])).all
    assert (after.when.tzinfo, after.when.fold, after.last.maxlen) == (BERLIN.tzinfo, 1, 2)
    assert (after.by_user["new"], after.model_fields_set) == ([], {"when", "last"})


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Camel, Camel(userId=1)),
        *[(Written, Written(user_id=1)), (Read, Read(userId=1))] * (PYDANTIC >= (2, 11)),
        (Login, Login(key="secret")),
        (pydantic.SecretStr, pydantic.SecretStr("secret")),
        (collections.Counter[int], collections.Counter([1, 1, 2])),
        (collections.OrderedDict[int, int], collections.OrderedDict({2: 1, 1: 2})),
        (collections.defaultdict[int, list[int]], collections.defaultdict(list, {1: [2]})),
        (int, 10**4299),
    ],
    ids=lambda it: getattr(it, "__name__", ""),
)
def test_it_comes_back_the_same(moved, hint, value):
    after = moved(hint, value)
    assert (type(after), after) == (type(value), value)


@pytest.mark.parametrize(("factory", "default"), [(int, 0), (lambda: 100, 100)])
def test_a_defaultdict_keeps_its_default(moved, factory, default):
    after = moved(collections.defaultdict[str, int], collections.defaultdict(factory, a=1))
    assert (after["a"], after["new"]) == (1, default)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (collections.defaultdict[str, int], collections.defaultdict(iter(range(9)).__next__)),
        (int, 10**4300),
        (dict[str, list[int]], {"a": [-(10**5000)]}),
    ],
    ids=["factory", "int", "nested int"],
)
def test_what_would_change_is_refused_by_name(moved, hint, value):
    with pytest.raises(RelocationError, match="field 'it' of Holder"):
        moved(hint, value)


class Seat(pydantic.BaseModel):
    name: str


class Table(pydantic.BaseModel):
    seat: Seat


@dataclasses.dataclass(slots=True)
class SlottedTable:
    seat: Seat


@pytest.mark.parametrize("hint", [Table, SlottedTable])
def test_a_rollback_keeps_the_fields_that_it_does_not_know(system, hint):
    fields = {"it": {"seat": {"name": "ann", "chips": 5}, "stakes": [1]}}
    host = system.spawn(SpotHost([holder(hint)]))
    host.ask(RestoreSpot(SpotState("t", "Holder", fields, ()), redefine=True))
    host.ask(SendToSpot("t", None)).seat.name = "bob"
    fields["it"]["seat"]["name"] = "bob"
    assert host.ask(CaptureSpot("t")).fields == fields
