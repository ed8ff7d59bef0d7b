import json
import stat

import attrs
import pytest
from helpers import all_stores, command
from inside import damage, leftovers

from tickwright.actors import CaptureSweeper, Spot, SpotHost
from tickwright.messages import Entry, StoreMismatch, Tick
from tickwright.stores import Folder


@attrs.define
class Room(Spot):
    heard: int = 0

    def on_message(self, message):
        self.heard += 1
        return self.heard


def sweep(system, folder):
    return system.spawn(CaptureSweeper(Folder(folder, "*.csv", len), idle_after=0)).ask(Tick())


@pytest.fixture
def exported(new_system, tmp_path, clock):
    """A SQLite store with some of everything, and its export."""
    system = new_system(store := f"sqlite:///{tmp_path}/source.db")
    system.timers.set("q", "é\0", delay=50, tenant="t", payload={"a": [1.5]}, priority=3)
    clock.jump(1.000001)
    system.timers.set("q", "é\0", delay=50, tenant="t", payload={"a": [1.5]}, priority=3)
    system.timers.set("q", "cron", cron="0 9 * * *", tz="Europe/Berlin", payload="victim")
    system.timers.set("q", "fired", every=60)
    system.timers.flush("q", "fired")
    system.backlog.publish_many(Entry("q", "k", n, kind="n", seq=n) for n in range(250))
    system.backlog.publish("d", "k", "victim")
    system.backlog.publish("d", "gone", "poison", priority=-2)
    system.backlog.fail(system.backlog.claim("d", "gone", attempts=1), "why\tnot")
    for _ in range(300):
        system.spots.tell("room", None, start=Room())
    damage(store, b'"victim"', b"\xff{")
    (tmp_path / "a.csv").touch()
    system.spawn(CaptureSweeper(Folder(tmp_path, "*.csv", str), idle_after=0)).ask(Tick())
    counts = system.transfer.export(tmp_path / "export.jsonl")
    assert counts == {"timer": 3, "entry": 252, "dead": 1, "spot": 1, "record": 1}
    return tmp_path / "export.jsonl"


def content(path):
    lines = [json.loads(line) | {"epoch": 0} for line in path.read_text().splitlines()]
    return sorted(
        lines, key=lambda line: (line["type"], line.get("queue", ""), line.get("key", ""))
    )


@all_stores
@pytest.mark.parametrize("windows", [False, True])
def test_nothing_is_lost(exported, system, tmp_path, windows):
    original = content(exported)
    if windows:
        exported.write_bytes(
            b"\xef\xbb\xbf"
            + exported.read_bytes().replace(b"\n", b"\r\n\r\n").replace(b"\\u00e9", "é".encode())
        )
    system.transfer.load(exported)
    assert system.transfer.load(exported)["spot that exists"] == 1
    system.transfer.export(tmp_path / "again.jsonl")
    assert content(tmp_path / "again.jsonl") == original
    assert system.spots.list()[0].epoch == 2
    system.spawn(SpotHost([Room], durable=True))
    assert system.spots.ask("room", None) == 301
    assert sweep(system, tmp_path).failed == 0  # it would, if it were tried again


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: text.encode("utf-16"), "not UTF-8"),
        (lambda text: text[:-30].encode(), "line 259: it is not JSON"),
        (lambda text: "".join(text.splitlines(True)[:-1]).encode(), r"line 259, .* cut short"),
        (
            lambda text: ("".join(text.splitlines(True)[:9]) + text).encode(),
            r"line 10: .* cut short",
        ),
        (lambda text: text.partition("\n")[2].encode(), "begins with"),
        (lambda text: text.replace('"seq": 7,', '"sequence": 7,').encode(), "no field 'sequence'"),
        (lambda text: text.replace("+00:00", "").encode(), "naive"),
        (lambda text: text.replace('"every": null', '"every": 5').encode(), "not both"),
        (lambda text: b"", "empty"),
    ],
)
def test_a_bad_export_adds_nothing(exported, system, store, edit, cause):
    exported.write_bytes(edit(exported.read_text()))
    system.timers.stats()
    with pytest.raises(ValueError, match=cause):
        system.transfer.load(exported)
    assert leftovers(store) == []


def test_a_newer_export_is_refused(system, tmp_path):
    (tmp_path / "x").write_text('{"type": "tickwright", "format": 4}')
    with pytest.raises(StoreMismatch, match="format 4"):
        system.transfer.load(tmp_path / "x")


def test_an_export_replaces_only_an_export(system, store, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (notes, store.removeprefix("sqlite:///")):
        with pytest.raises(ValueError, match="is no export"):
            system.transfer.export(path)
    assert system.transfer.export(tmp_path / "x") == system.transfer.export(tmp_path / "x") == {}


def test_an_import_after_an_edit_adds_nothing_twice(exported, system):
    system.transfer.load(exported)
    before = system.backlog.stats()["q"]
    exported.write_text(exported.read_text().replace('"seq": 7,', '"seq": 70,'))
    system.transfer.load(exported)
    assert system.backlog.stats()["q"] == before


def test_an_export_is_private_and_touches_no_other_file(system, tmp_path):
    (other := tmp_path / "x.part").write_text("mine")
    (path := tmp_path / "x").touch(0o644)
    system.transfer.export(path)
    assert (stat.S_IMODE(path.stat().st_mode), other.read_text()) == (0o600, "mine")
    assert [each.name for each in tmp_path.glob("*.part")] == ["x.part"]


@all_stores
def test_the_store_wins_unless_the_file_is_to_replace(system, store, tmp_path):
    def state():
        settings = system.backlog.settings("q")
        return system.timers.get("q", "k").payload, settings.paused, settings.paused_tenants

    system.timers.set("q", "k", delay=10**9, payload="old")
    system.backlog.configure("q", running=1)
    system.transfer.export(path := tmp_path / "x")
    system.timers.set("q", "k", delay=10**9, payload="new")
    system.backlog.pause("q"), system.backlog.pause("q", tenant="t")
    assert system.transfer.load(path) == {"queue that exists": 1, "timer that exists": 1}
    assert state() == ("new", True, ("t",))
    assert "queue: 1, timer: 1" in command("import", path, "--replace", "--store", store).stdout
    assert state() == ("old", False, ())
