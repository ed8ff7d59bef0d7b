"""The shape of a spot's state: versions, transient fields, and the classes that it may hold."""

import dataclasses
import enum
from datetime import UTC, datetime
from typing import Annotated, Literal

import attrs
import pydantic
import pytest
from helpers import all_stores, each_kind_of_store, run_python

from tickwright.actors import Spot, SpotHost, every, transient
from tickwright.messages import (
    CaptureSpot,
    InvalidValue,
    RelocationError,
    RestoreSpot,
    SendToSpot,
    SpotState,
    StartSpot,
)


@attrs.define
class First(Spot):
    spot_type = "Game"
    score: int = 0

    def on_message(self, message):
        self.context.save()
        return attrs.asdict(self)


@attrs.define
class Third(Spot):
    spot_type = "Game"
    spot_version = 3
    scores: dict[str, int] = attrs.Factory(dict)
    on_message = First.on_message

    @classmethod
    def migrate(cls, fields, version):
        if version == 1:
            return {"points": 10 // fields["score"]}
        return {"scores": {"all": fields["points"]}}


@all_stores
def test_a_state_is_migrated_and_never_goes_back_to_an_older_node(node, clock):
    old = node("old", [First])
    old.spots.start("g", First(score=5))
    new = node("new", [Third])
    old.spots.move("g")
    assert old.spots.ask("g", None) == {"scores": {"all": 2}}
    with pytest.raises(RelocationError, match="Game in version 3"):
        old.spots.move("g", "old")
    assert old.spots.start_many({"a": Third(), "b": Third()}) == 2
    clock.advance(0)
    assert old.spots.stats() == {"new": 3}
    new.stop()
    clock.advance(15)
    assert [(it.spot_type, it.node, it.problem) for it in old.spots.list()] == [
        ("Game", None, "it waits for a node that has the type Game in version 3")
    ] * 3
    node("newer", [Third])
    assert old.spots.ask("g", None) == {"scores": {"all": 2}}


@each_kind_of_store
def test_a_sleeper_wakes_only_on_a_node_that_knows_its_version(node, new_store, clock, tmp_path):
    old = node("old", [First], sleep_after=1)
    old.spots.start("g", First(score=5))
    clock.advance(1)
    old.stop()
    new = node("new", [Third], sleep_after=1)
    assert new.spots.ask("g", None) == {"scores": {"all": 2}}
    clock.advance(1)
    new.stop()
    old = node("old", [First])
    old.spots.tell("g", None)
    clock.advance(3)
    assert old.spots.list()[0].asleep
    old.transfer.export(tmp_path / "all.jsonl")
    elsewhere = node("old", [First], store=new_store())
    elsewhere.transfer.load(tmp_path / "all.jsonl")
    clock.advance(3)
    assert "version 3" in elsewhere.spots.list()[0].problem


@each_kind_of_store
def test_a_migration_that_raises_parks_the_spot_intact(node, clock):
    old = node("old", [First])
    old.spots.start("g", First(score=0))
    new = node("new", [Third])
    with pytest.raises(RelocationError, match="migrate from version 1 raised ZeroDivisionError"):
        old.spots.move("g")
    old.stop()
    clock.advance(2)
    assert "migrate from version 1 raised ZeroDivisionError" in new.spots.list()[0].problem
    node("back", [First])
    assert new.spots.ask("g", None) == {"score": 0}


def carried(system, spot, to=None, edit=lambda state: state, **options):
    """The spot's answer and its state, after a move by hand."""
    source, target = (system.spawn(SpotHost([kind])) for kind in (type(spot), to or type(spot)))
    source.ask(StartSpot("s", spot))
    state = SpotState.from_json(source.ask(CaptureSpot("s")).to_json())
    target.ask(RestoreSpot(edit(state), **options))
    return target.ask(SendToSpot("s", None)), target.ask(CaptureSpot("s"))


def test_a_move_by_hand_migrates_too(system):
    fields, state = carried(system, First(score=1), Third)
    assert (fields, state.spot_version) == ({"scores": {"all": 10}}, 3)
    with pytest.raises(RelocationError, match="spot_version is 3"):
        carried(system, Third(), First)


def test_a_field_or_a_timer_may_not_take_a_name_of_spots():
    with pytest.raises(InvalidValue, match="migrate takes a name"):
        SpotHost([attrs.make_class("Bird", ["migrate"], (Spot,))])
    with pytest.raises(InvalidValue, match="on_suspend takes a name"):
        type("Bird", (Spot,), {"on_suspend": every(1)(lambda self, tick: None)})


@pytest.mark.parametrize("mistake", ["2", 2.0, 20261229, attrs.field(default=2)])
def test_a_version_under_which_migrate_would_never_run_is_refused(mistake):
    members = {"spot_version": mistake, "migrate": classmethod(lambda cls, fields, version: fields)}
    with pytest.raises(InvalidValue, match="spot_version must be a whole number from 1 to 1,000"):
        SpotHost([attrs.define(type("Purse", (Spot,), members))])


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Pawn:
    at: tuple[int, int]


@attrs.define
class Rook:
    moved: bool
    paths: list = transient(factory=list)


class Player(pydantic.BaseModel, strict=True, extra="forbid"):
    kind: Literal["player"] = "player"
    name: str = pydantic.Field(alias="Name")
    since: datetime = datetime(2030, 1, 1, tzinfo=UTC)


Piece = Annotated[Pawn | Rook | Player | Colour | None, "any"]


@attrs.define
class Board(Spot):
    pieces: dict[str, Piece] = attrs.Factory(dict)
    turn: Player | None = None
    pawn: Pawn = attrs.Factory(lambda: Pawn((0, 0)))
    connection: "NeverImported" = transient()  # noqa: F821

    def on_message(self, message):
        return message or self


PIECES = [Pawn((1, 2)), Rook(True, paths=[object()]), Player(Name="Ada"), Colour.RED, None]


def test_state_may_hold_dataclasses_models_and_unions(system):
    board = Board(dict(zip("abcde", PIECES, strict=True)), PIECES[2], connection=object())
    after, state = carried(system, board)
    assert (after, after.connection, after.pieces["b"].paths) == (board, None, [])
    assert "connection" not in state.fields


def test_fields_that_a_dataclass_or_a_model_lacks_are_kept(system):
    def newer(state):
        state.fields["turn"]["rank"] = state.fields["pawn"]["rank"] = 1
        return state

    _, state = carried(system, Board(turn=PIECES[2]), edit=newer, redefine=True)
    assert state.fields["turn"]["rank"] == state.fields["pawn"]["rank"] == 1


def test_messages_and_replies_may_too(new_system):
    new_system().spawn(SpotHost([Board], durable=True, messages=[Pawn | Player]))
    spots = new_system().spots
    for message in (Pawn((1, 2)), Player(Name="Ada")):
        assert spots.ask("b", [message], start=Board(turn=PIECES[2])) == [message]


def test_pydantic_is_never_imported():
    code = """
        import sys, attrs
        from tickwright.actors import ActorSystem, Spot, SpotHost

        @attrs.define
        class Plain(Spot):
            items: list[int | str] = attrs.Factory(list)

        with ActorSystem("sqlite:///:memory:") as system:
            system.spawn(SpotHost([Plain], durable=True))
            system.spots.start("p", Plain([1]))
        print("pydantic" in sys.modules)
    """
    assert run_python(code).stdout == "False\n"
