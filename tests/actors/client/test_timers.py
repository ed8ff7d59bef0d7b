import asyncio
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from helpers import all_stores
from inside import leftovers

from tickwright.actors import BacklogWorker, ShardScanner
from tickwright.messages import GetStats, Pause, Resume, Tick, TickwrightError, Timer


@pytest.fixture
def scanner(system):
    return system.spawn(ShardScanner(interval=10**8))


@pytest.fixture
def fired(system, clock, scanner):
    """(seconds since the start, task) for each task of queue "q"."""
    fired, start = [], clock.now()

    def note(batch):
        fired.extend(((clock.now() - start).total_seconds(), task) for task in batch)

    system.spawn(BacklogWorker("q", note, interval=10**8))
    return fired


def summary(fired):
    return [(at, task.payload) for at, task in fired]


@all_stores
def test_a_timer_fires_on_time_and_leaves_nothing(system, clock, fired, store):
    start = clock.now()
    system.timers.set("q", "k", delay=30, name="idle", payload={"n": 1}, tenant="t")
    system.timers.set("q", "k", at=start + timedelta(seconds=7.000001))
    waiting = system.timers.get("q", "k", name="idle", tenant="t")
    assert (waiting.due_at, waiting.payload) == (start + timedelta(seconds=30), {"n": 1})
    clock.advance(100)
    assert summary(fired) == [(7.000001, None), (30, {"n": 1})]
    task = fired[1][1]
    assert (task.kind, task.set_at, task.due_at) == ("idle", start, waiting.due_at)
    assert task.id != fired[0][1].id
    assert leftovers(store) == []


@all_stores
def test_debounce_is_capped_by_max_wait(system, clock, fired):
    for turn in range(6):
        system.timers.set("q", "k", delay=30, max_wait=70, payload=turn)
        clock.advance(20)
    clock.advance(100)
    assert summary(fired) == [(70, 3), (130, 5)]


@all_stores
def test_keep_and_earlier(system, clock, fired):
    def set(delay, if_exists):
        return system.timers.set("q", "k", delay=delay, payload=delay, if_exists=if_exists)

    assert [set(20, "keep"), set(5, "keep"), set(30, "earlier"), set(10, "earlier")] == [1, 0, 0, 1]
    clock.advance(100)
    assert summary(fired) == [(10, 10)]


@all_stores
def test_cancel_and_flush(system, clock, fired):
    timers = system.timers
    for key in ("cancelled", "flushed"):
        timers.set("q", key, delay=10, payload=key)
    timers.set("q", "repeating", every=60, payload="repeating")
    assert [timers.cancel("q", "cancelled") for _ in range(2)] == [True, False]
    assert [timers.flush("q", "flushed") for _ in range(2)] == [True, False]
    clock.advance(1)
    assert timers.flush("q", "repeating")
    clock.advance(60)
    assert summary(fired) == [(0, "flushed"), (1, "repeating"), (60, "repeating")]


@all_stores
def test_every_keeps_its_beat_and_fires_once_after_downtime(system, clock, fired):
    system.timers.set("q", "k", every=10, delay=3)
    clock.advance(15)
    clock.jump(1000)
    clock.advance(10)
    assert [at for at, _ in fired] == [3, 13, 1015, 1023]


@all_stores
@pytest.mark.parametrize("rule", [{"every": 60}, {"cron": "* * * * *"}])
def test_a_repeating_timer_does_not_pile_up(system, clock, scanner, rule):
    system.timers.set("q", "k", **rule)
    clock.advance(600)
    system.timers.set("q", "k", **rule)
    clock.advance(600)
    running = system.backlog.claim("q", lease=3600)
    assert len(running) == 1
    clock.advance(600)
    assert system.backlog.ack(running) == 1


@all_stores
@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("30 2 * * *", (2040, 3, 10), ["10 02:30 -0500", "11 03:00 -0400", "12 02:30 -0400"]),
        ("30 1 * * *", (2040, 11, 3), ["03 01:30 -0400", "04 01:30 -0400", "05 01:30 -0500"]),
        ("@daily", (2040, 11, 2, 12), ["03 00:00 -0400", "04 00:00 -0400", "05 00:00 -0500"]),
    ],
)
def test_cron_across_daylight_saving(system, clock, fired, cron, start, expected):
    zone = ZoneInfo("America/New_York")
    clock.jump(datetime(*start, tzinfo=zone) - clock.now())
    system.timers.set("q", "k", cron=cron, tz=zone.key)
    clock.advance(timedelta(days=3))
    assert [f"{task.due_at.astimezone(zone):%d %H:%M %z}" for _, task in fired] == expected


def test_cron_set_in_the_repeated_hour_is_not_in_the_past(system, clock):
    zone = ZoneInfo("America/New_York")
    clock.jump(datetime(2040, 11, 4, 1, 10, fold=1, tzinfo=zone) - clock.now())
    system.timers.set("q", "k", cron="30 1 * * *", tz=zone)
    assert system.timers.get("q", "k").due_at > clock.now()


@all_stores
def test_a_timer_set_by_its_own_handler_outlives_the_ack(system, clock, scanner):
    seen = []

    def again(batch):
        seen.append(count := batch[0].payload)
        if count < 3:
            system.timers.set("q", "k", delay=0, payload=count + 1)
            system.timers.flush("q", "k")

    system.spawn(BacklogWorker("q", again))
    system.timers.set("q", "k", delay=1, payload=1)
    clock.advance(1)
    assert seen == [1, 2, 3]


@all_stores
def test_listing_in_pages(system):
    timers = [Timer(f"q{n % 2}", f"k{n}", delay=n // 10, tenant="ab"[: n % 3]) for n in range(100)]
    assert system.timers.set_many(iter(timers)) == 100
    for scope in ({}, {"queue": "q1"}, {"tenant": "a"}, {"queue": "q0", "key": "k6"}):
        found = list(page := system.timers.list(**scope, limit=7))
        while page.next:
            found += (page := system.timers.list(**scope, limit=7, after=page.next))
        wanted = [t.key for t in timers if all(getattr(t, k) == v for k, v in scope.items())]
        assert sorted(timer.key for timer in found) == sorted(wanted)
        assert found == sorted(found, key=lambda timer: timer.due_at)


@all_stores
def test_the_scanner_goes_in_batches_and_reports(system, clock):
    scanner = system.spawn(ShardScanner(batch=10))
    scanner.ask(Pause())
    system.timers.set_many(Timer("q", str(n), delay=1) for n in range(500))
    clock.advance(5)
    report = scanner.ask(Tick())
    assert report.more and 10 <= report.fired <= 160
    scanner.ask(Resume())
    clock.advance(0)
    details = scanner.ask(GetStats()).details
    assert (details["timers_fired"], details["errors"], details["node"]) == (500, 0, "a")
    assert details["last_scan_at"] == clock.now()
    assert system.backlog.stats()["q"].depth == 500


@all_stores
def test_scanners_and_workers_on_many_nodes_run_each_timer_once(new_system, clock):
    keys = []
    for _ in range(3):
        system = new_system()
        system.spawn(ShardScanner(batch=20))
        system.spawn(BacklogWorker("q", lambda batch: keys.extend([batch.key] * len(batch))))
    system.timers.set_many(Timer("q", str(n), delay=n % 3) for n in range(600))
    system.timers.set_many(Timer("q", f"cron{n}", cron="* * * * *") for n in range(50))
    clock.advance(60)
    assert len(keys) == len(set(keys)) == 650


@all_stores
def test_health_reports_overdue_timers(system, clock):
    system.timers.set("q", "k", delay=1)
    clock.advance(61)
    assert system.health().status == "degraded"
    assert "overdue by 60 s" in system.health().problems[0]
    system.spawn(ShardScanner())
    clock.advance(0)
    assert system.health().ok


@all_stores
def test_awaiting_callers(system):
    async def main():
        await asyncio.gather(*(system.timers.set.aio("q", str(n), delay=n) for n in range(50)))
        assert await system.timers.cancel.aio("q", "3")
        return await system.timers.list.aio()

    assert len(asyncio.run(main())) == 49
    system.stop()
    assert asyncio.run(system.timers.set.aio("q", "after the stop", delay=1))
    assert len(system.timers.list()) == 50


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def doubling(depth):
    return [doubling(depth - 1)] * 2 if depth else 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"delay": None}, "needs one of"),
        ({"delay": -1}, "delay"),
        ({"delay": float("nan")}, "delay"),
        ({"max_wait": 0.5}, "max_wait"),
        ({"at": datetime(2041, 1, 1, tzinfo=UTC)}, "without delay"),
        ({"delay": None, "at": datetime(2041, 1, 1)}, "naive"),
        ({"delay": None, "cron": "61 * * * *"}, "cron"),
        ({"delay": None, "cron": "0 0 30 2 *"}, "cron"),
        ({"delay": None, "cron": "* * * * *", "tz": "../Mars"}, "tz"),
        ({"every": 0}, "every"),
        ({"if_exists": "update_at"}, "if_exists"),
        ({"priority": 1.5}, "priority"),
        ({"name": "é" * 513}, "1024 bytes"),
        ({"tenant": 7}, "tenant"),
        ({"payload": {1, 2}}, "set"),
        ({"payload": {1: 2}}, "key 1"),
        ({"payload": [float("nan")]}, "NaN"),
        ({"payload": "é" * 2**19}, "1 MiB"),
        ({"payload": doubling(90)}, "1 MiB"),
        ({"payload": nested(101)}, "nested"),
    ],
)
def test_a_bad_timer_is_refused(system, options, cause):
    with pytest.raises(TickwrightError, match=cause) as caught:
        system.timers.set("q", "k", **{"delay": 1, "payload": nested(100)} | options)
    assert isinstance(caught.value, ValueError | TypeError)
    assert len(system.timers.list()) == 0


@all_stores
def test_the_scanner_hears_of_every_earlier_timer(system, clock, fired):
    system.timers.set("q", "capped", delay=100, payload="capped")
    system.timers.set("q", "kept", delay=100)
    clock.advance(10)
    system.timers.set("q", "capped", delay=15, max_wait=20, payload="capped")
    clock.advance(20)
    system.timers.set_many(
        [Timer("q", "kept", delay=1, if_exists="keep"), Timer("q", "new", delay=5, payload="new")]
    )
    clock.advance(20)
    assert summary(fired) == [(20, "capped"), (35, "new")]


@all_stores
def test_to_flush_an_overdue_cron_fires_it_once(system, clock):
    system.timers.set("q", "k", cron="@hourly")
    clock.jump(5000)
    assert system.timers.flush("q", "k")
    assert system.timers.get("q", "k").due_at == datetime(2040, 1, 1, 2, tzinfo=UTC)


@all_stores
def test_a_beat_goes_on_behind_an_entry_that_backs_off(system, clock, scanner):
    system.backlog.publish("q", "k")
    system.timers.set("q", "k", every=1)
    clock.advance(1)
    batch = system.backlog.claim("q")
    batch.done(batch[1])
    system.backlog.fail(batch, delay=100)
    clock.advance(5)
    assert system.backlog.stats()["q"].depth == 2


@all_stores
def test_keep_replaces_a_parked_cron(system, tmp_path):
    line = '{"type": "timer", "queue": "q", "key": "k", "due_at": "2200-01-01T00:00:00Z"}'
    (tmp_path / "x").write_text('{"type": "tickwright", "format": 1}\n' + line)
    system.transfer.load(tmp_path / "x")
    assert system.timers.set("q", "k", cron="@daily", if_exists="keep")
    assert not system.timers.set("q", "k", cron="@hourly", if_exists="keep")


@all_stores
def test_coroutines_share_a_store_call_and_not_a_cancellation(system):
    async def main():
        calls = [system.timers.set.aio("q", str(n), delay=1) for n in range(100)]
        calls += [system.backlog.publish.aio("w", "k", n) for n in range(30)]
        first, *rest = map(asyncio.ensure_future, calls)
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*rest)

    assert all(asyncio.run(main()))
    assert system.timers.stats().waiting >= 99
    assert [task.payload for task in system.backlog.claim("w")] == list(range(30))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda system: system.timers.set_many(Timer("q", "k", delay=1)),
        lambda system: system.backlog.publish_many(None),
        lambda system: system.backlog.retry("q", 5),
        lambda system: system.timers.list(after='[1, "\\ud800", "", ""]'),
        lambda system: BacklogWorker("q", lambda batch: (yield)),
    ],
)
def test_a_wrong_kind_of_argument_is_our_own_error(system, mistake):
    with pytest.raises(TickwrightError):
        mistake(system)


@pytest.mark.parametrize(
    ("day", "cron", "expected"),
    [
        ("03-24", "15 30 2 * * *", ["25 01:00:15", "26 00:30:15"]),
        ("03-24", "15,45 30 2 * * *", ["25 01:00:15", "25 01:00:45", "26 00:30:15"]),
        ("10-27", "15 30 2 * * *", ["28 00:30:15", "29 01:30:15"]),
        ("10-27", "*/30 0 2 * * *", ["28 00:00:00", "28 00:00:30", "29 01:00:00"]),
        ("10-27", "15 0 */6 * * *", ["27 16:00:15", "27 22:00:15", "28 05:00:15"]),
    ],
)
def test_six_fields_at_a_change_of_daylight_saving(system, clock, day, cron, expected):
    clock.jump(datetime.fromisoformat(f"2040-{day}T12:00Z") - clock.now())
    system.timers.set("q", "k", cron=cron, tz="Europe/Berlin")
    scanner, dues = system.spawn(ShardScanner()), []
    for _ in expected:
        dues.append(system.timers.get("q", "k").due_at)
        clock.jump(dues[-1] - clock.now())
        scanner.ask(Tick())
    assert [f"{due:%d %H:%M:%S}" for due in dues] == expected


@pytest.mark.parametrize(
    ("cron", "tz", "start", "expected"),
    [
        ("0 0 * * SAT-SUN", "UTC", "2040-01-02", ["07 00:00", "08 00:00", "14 00:00"]),
        ("0 0 * * 2,6-0", "UTC", "2040-01-02", ["03 00:00", "07 00:00", "08 00:00"]),
        ("0 */6 * * *", "Australia/Lord_Howe", "2040-10-06 23:00", ["07 00:00", "07 06:00"]),
        ("0 */6 * * *", "Australia/Lord_Howe", "2040-03-31 23:00", ["01 00:00", "01 06:00"]),
        ("30 2 * * *", "Europe/Berlin", "2040-03-25", ["25 03:00", "26 02:30"]),
        ("30 2 * * *", "Europe/Berlin", "2040-10-28", ["28 02:30", "29 02:30"]),
        ("30 */2 * * *", "Europe/Berlin", "2040-03-25", ["25 00:30", "25 04:30"]),
        ("*/40 2 * * *", "Europe/Berlin", "2040-10-28", ["28 02:00", "28 02:40"] * 2),
    ],
)
def test_cron_at_the_ends_of_weeks_and_of_summer_time(system, clock, cron, tz, start, expected):
    zone, shown = ZoneInfo(tz), []
    due = datetime.fromisoformat(start).replace(tzinfo=zone)
    for _ in expected:
        clock.jump(due - clock.now())
        system.timers.set("q", "k", cron=cron, tz=tz)
        due = system.timers.get("q", "k").due_at
        shown.append(f"{due.astimezone(zone):%d %H:%M}")
    assert shown == expected


def test_a_wrong_declaration_names_its_timer(system):
    timers = [Timer("q", "a", every=1), Timer("q", "nightly", cron="0 25 * * *")]
    with pytest.raises(ValueError, match=r"timer 2, for key 'nightly' of queue 'q': cron .* hour"):
        system.timers.declare("g", timers)
