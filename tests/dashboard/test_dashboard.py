"""What the dashboard shows and does, over HTTP."""

import contextlib
import sqlite3

import pytest
from helpers import Probe, all_stores, each_kind_of_store, until
from rooms import Misfit, Room
from starlette.applications import Starlette
from starlette.routing import Mount
from web import bury, request, serving, visit

from tickwright.actors import BacklogWorker, CaptureSweeper, ShardScanner, SpotHost, TtlExpirer
from tickwright.dashboard import dashboard
from tickwright.messages import DashboardAction, Entry, QueueSettings, Tick
from tickwright.stores import Folder, Shape, SqliteTable

HOSTILE = """<marquee x="'>&amp;{{7*7}}/../%2F?a=1#é"""


@pytest.fixture
def site(system):
    """`system` has no actor, unless the test spawns one."""
    app = Starlette(routes=[Mount("/ops/jobs", dashboard(system, authorize=lambda _: "ann"))])
    with serving(app) as url:
        yield f"{url}/ops/jobs/"


def shows(url, text, **query):
    """A slow reading is shown again for a while, so a change made elsewhere may take that long."""
    return until(lambda: text in (page := visit(url, **query)).text and page)


def done(events):
    return [(event.action, event.count, event.by) for event in events(DashboardAction)]


def test_an_empty_store_says_how_to_begin(site):
    assert "Nothing uses this store yet" in visit(site).text
    for page, hint in {
        "queues": "No queues yet",
        "tasks": "No tasks yet",
        "dead": "No dead letters",
        "timers": "No timers are waiting",
        "nodes": "No node is running",
        "spots": "No durable spots",
        "outbox": "has no outbox",
        "upkeep": "Nothing is in quarantine",
    }.items():
        assert hint in visit(site + page).text


def test_the_overview_says_what_is_wrong_since_when_and_where(site, system, new_system, clock):
    new_system(node="b").spawn(BacklogWorker("served", print))
    clock.advance(5)
    assert "All is well" in visit(site).text

    bury(system, "emails", "k", "boom")
    system.backlog.publish("forgotten", "k")
    system.timers.set("served", "k", delay=60)
    system.spots.start("lobby", Room())
    clock.advance(240)
    page = shows(site, "4 things need attention")
    assert "overdue by 180 s no ShardScanner runs, or none keeps up for 3 min" in page.text
    assert "1 dead letter in queue 'emails' boom Traceback for 4 min" in page.text
    assert "No worker takes this queue" in page.follow("No worker takes the queue").text
    assert "it waits for a node that has the type Room" in page.follow("Spots are parked").text


def test_a_node_shows_its_tree_and_since_when_it_is_unwell(site, new_system, clock):
    other = new_system(node="b")
    other.spawn(ShardScanner(), name="scanner")
    fragile = other.supervisor("group", strategy="one_for_all").spawn(Probe(), name="fragile")

    def crash(ref):
        ref.tell(KeyError("oops"))
        clock.advance(0)
        other.spawn(Probe())  # on a ManualClock, this is when the node tells its status
        clock.advance(0)

    crash(fragile)
    text = visit(site + "nodes").text
    assert "group supervises, one for all fragile KeyError: 'oops' running 0 of 64" in text

    crash(other.spawn(Probe(), name="doomed", max_restarts=0))
    clock.advance(180)
    page = shows(site, "Node b has failed")
    assert "for 3 min" in page.text
    assert "doomed KeyError: 'oops' failed" in page.follow("Node b").text


@each_kind_of_store
def test_a_queue_has_charts_tenants_and_limits(site, system, clock, events):
    backlog = system.backlog
    backlog.publish_many(Entry("q", f"k{n}", tenant="big" if n else "") for n in range(4))
    clock.advance(2 * 86400)
    page = visit(site + "queue", queue="q")
    assert "0 published" in page.text and "4 published" in page.follow("Week").text
    assert "big 3 Pause default 1 Pause" in page.text

    page = page.press("Pause")
    assert "Paused the queue “q”." in page.text and backlog.settings("q").paused
    page = page.press("Resume").press("Save", rate=5, rate_seconds=60, running="", fair="on")
    assert backlog.settings("q") == QueueSettings(rate=(5, 60), fair=True)
    assert "5/min, fair" in visit(site + "queues").text
    refused = page.press("Save", rate=5, rate_seconds=60, running="0")
    assert refused.status == 400 and "running" in refused.text
    assert backlog.settings("q").fair
    assert done(events) == [(name, 1, "ann") for name in ("pause", "resume", "configure")]


@all_stores
def test_tasks_are_found_followed_and_cancelled(site, system, events):
    backlog = system.backlog
    backlog.configure("q", keep_done=60)
    id = backlog.publish("q", "report", {"month": 7}, tenant="acme", headers={"request": "r1"})
    batch = backlog.claim("q")
    batch.done(batch[0], result="42 pages")
    backlog.ack(batch)
    backlog.publish_many(Entry("q", f"k{n}", tenant="bulk") for n in range(60))
    backlog.publish("q", "kept")

    found = visit(site + "tasks", queue="q", tenant="acme", key="report", id=id)
    text = found.follow("report").text
    assert all(each in text for each in ('"month": 7', '"request": "r1"', "42 pages", "done"))
    assert "give its key too" in visit(site + "tasks", queue="q", id=id).text

    page = first = visit(site + "tasks", queue="q", tenant="bulk", state="waiting")
    keys = []
    while page:
        keys += [label for label, url in page.links if "/task?" in url]
        page = "Next page" in page.text and page.follow("Next page")
    assert sorted(keys) == sorted(f"k{n}" for n in range(60))

    question = first.follow("Cancel all that match")
    assert backlog.stats()["q"].depth == 61
    assert "Cancelled 60 tasks of the tenant “bulk”" in question.press("Cancel 60 tasks").text
    assert [task.key for task in backlog.list("q", state="waiting")] == ["kept"]
    assert done(events) == [("cancel", 60, "ann")]


@each_kind_of_store
def test_dead_letters_go_by_group_and_only_those_that_were_counted(site, system, clock, events):
    for key, error in {"a": "timeout", "b": "refused", "c": "timeout"}.items():
        bury(system, "q", key, error)
    groups = visit(site + "dead").follow("q")
    question = groups.follow("timeout").follow("Discard")
    clock.advance(1)
    bury(system, "q", "late", "timeout")
    assert "Discarded 2 dead letters" in question.press("Discard 2 dead letters").text
    assert [task.key for task in system.backlog.dead("q")] == ["b", "late"]

    assert "Retried 1 dead letter" in groups.follow("refused").follow("b").press("Retry").text
    assert "Retried 1 dead letter" in visit(site + "dead", queue="q").press("Retry all").text
    assert system.backlog.stats()["q"].depth == 2
    assert done(events) == [("discard", 2, "ann"), ("retry", 1, "ann"), ("retry", 1, "ann")]


def test_a_cancel_takes_only_what_it_counted_however_often_it_is_sent(site, system, clock):
    bury(system, "q", "a", "boom")
    clock.advance(1)
    system.backlog.publish("q", "z")
    question = visit(site + "tasks", queue="q").follow("Cancel all that match")
    system.backlog.retry("q")  # which is older than what was counted
    assert "Cancelled 1 task" in question.press("Cancel 1 task").text
    assert "Cancelled 1 task" in question.press("Cancel 1 task").text  # the first answer again
    assert "Nothing was cancelled" in question.press("Cancel 1 task", once="another").text
    assert [task.key for task in system.backlog.list("q")] == ["a"]


def test_retry_all_takes_only_what_the_page_has_shown(site, system, clock):
    bury(system, "q", "a", "timeout")
    page = visit(site + "dead", queue="q")
    clock.advance(1)
    bury(system, "q", "b", "already charged")
    assert "Retried 1 dead letter" in page.press("Retry all").text
    assert [task.key for task in system.backlog.dead("q")] == ["b"]


def test_a_question_counts_anew_after_a_change(site, system):
    for count in (2500, 2000):
        system.backlog.purge("q", tenant="")
        system.backlog.publish_many(Entry("q", str(n)) for n in range(count))
        visit(site + "queue", queue="other").press("Save")
        assert f"Cancel {count:,} tasks?" in visit(site + "do", action="cancel", queue="q").text


def test_a_dead_letter_is_not_taken_for_a_later_task_with_its_id(site, system, clock):
    bury(system, "q", "k", "the first", id="x")
    listing = visit(site + "dead", queue="q").follow("the first")
    question = listing.follow("k").follow("Discard")
    clock.advance(3600)
    assert "the first" in listing.follow("k").text
    system.backlog.discard("q")
    system.backlog.publish("q", "k", id="x")
    system.backlog.fail(system.backlog.claim("q", attempts=1), "the second")
    question.press("Discard 1 dead letter")
    assert [task.error for task in system.backlog.dead("q")] == ["the second"]


def test_an_empty_name_is_not_taken_for_any(site, system):
    entries = [
        Entry("", ""),
        Entry("", "k"),
        Entry("", "k", tenant="t"),
        *[Entry("other", "k")] * 5,
    ]
    system.backlog.publish_many(entries)
    queue = visit(site + "queues").follow("(empty)")
    assert "Cancel 2 tasks?" in queue.follow("default").follow("Cancel all").text
    siblings = queue.follow("Depth").follow("(empty)").follow("All of this key")
    assert "Cancel 1 task?" in siblings.follow("Cancel all").text

    typed = {"typed": 1, "queue": "", "empty_queue": "on", "tenant": "", "key": ""}
    assert "Cancel 3 tasks?" in visit(site + "tasks", **typed).follow("Cancel all").text
    ticked = visit(site + "tasks", **typed, empty_tenant="on").follow("Cancel all")
    assert "Cancel 2 tasks? Queue (empty) Tenant default" in ticked.text


def test_a_task_that_cannot_be_decoded_is_shown_with_its_bytes(site, system, store):
    system.backlog.publish("q", "k")
    with contextlib.closing(sqlite3.connect(store.removeprefix("sqlite:///"))) as file, file:
        file.execute("UPDATE task_keys SET first_content = 'rubbish'")
    assert "b'rubbish'" in visit(site + "tasks").text
    assert system.backlog.claim("q") is None
    (group,) = system.backlog.dead_by_error("q")
    page = visit(site + "dead", queue="q").follow(group.error[:20]).follow("k")
    assert "b'rubbish'" in page.text and "Retried 1" in page.press("Retry").text


def test_a_timer_is_fired_and_cancelled(site, system, clock):
    ran = []
    system.spawn(ShardScanner())
    system.spawn(BacklogWorker("q", lambda batch: ran.append(batch.key)))
    system.timers.set("q", "sales", cron="0 7 * * *", tz="Asia/Tokyo")
    page = visit(site + "timers")
    assert "0 7 * * * Asia/Tokyo 2040-01-01 22:00:00 UTC in 22 h" in page.text
    page = page.follow("Fire now").press("Fire 1 timer")
    clock.advance(0)
    assert ran == ["sales"]
    assert "No timers are waiting" in page.follow("Cancel").press("Cancel 1 timer").text


@each_kind_of_store
def test_a_spot_is_moved_and_a_node_drained(site, system, node, clock, events):
    node("x")
    clock.advance(1)
    system.spots.start("lobby", Room(score=7))
    node("y")
    clock.advance(5)
    page = visit(site + "spots").follow("lobby")
    assert "Node x Epoch 1" in page.text and "step every 1 s" in page.text
    assert "Node y Epoch 2" in page.press("Move there", to="y").text

    question = visit(site + "nodes", name="y").follow("Drain")
    assert "1 spot moved" in question.press("Drain the node “y”").text
    assert "No other node takes" in visit(site + "nodes", name="x").follow("Drain").text
    assert done(events) == [("move", 1, "ann"), ("drain", 1, "ann")]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
def test_shapes_sources_and_quarantined_files(site, system, clock, tmp_path, db):
    db.run("CREATE TABLE logins (id INTEGER PRIMARY KEY, at)")
    db.run("INSERT INTO logins VALUES (1, 1e9)")
    logins = SqliteTable(tmp_path / "app #1?.db", "logins", created="at", unit="s")
    system.spawn(TtlExpirer([Shape("old logins", logins, ttl=7200)])).ask(Tick())
    (tmp_path / "bad.txt").touch()
    folder = Folder(tmp_path, "*.txt", lambda path: 1 / 0, settle=0)
    system.spawn(CaptureSweeper(folder, idle_after=0, attempts=1), tick=1)
    system.spawn(SpotHost([Room], durable=True))  # so that the node tells its figures often
    clock.advance(5)
    page = visit(site).follow("1 file in quarantine")
    assert "old logins ok a 2 h 1" in page.text and "*.txt degraded a 0 1" in page.text
    assert "bad.txt ZeroDivisionError" in page.text
    assert "The next sweep will try the file" in page.press("Retry").text


@each_kind_of_store
def test_users_text_stays_text_on_every_page(site, system, node, clock):
    names = {"tenant": HOSTILE, "payload": HOSTILE, "headers": {HOSTILE: HOSTILE}}
    bury(system, HOSTILE, HOSTILE, HOSTILE, id=HOSTILE, **names)
    system.backlog.publish(HOSTILE, HOSTILE + "\0\ud800", **names)
    system.timers.set(HOSTILE, HOSTILE, name=HOSTILE, delay=60, **names)
    system.spots.start(f"parked {HOSTILE}", Misfit())
    node(HOSTILE).spawn(Probe(), name=HOSTILE)
    system.spots.start(HOSTILE, Room(heard=[HOSTILE]))
    clock.advance(5)

    seen, waiting, kinds = {site}, [site], set()
    while waiting:
        page = visit(waiting.pop())
        assert page.status == 200 and "marquee" not in page.tags, page.url
        if HOSTILE in page.text:
            kinds.add(page.url.removeprefix(site).partition("?")[0])
        fresh = {url.partition("#")[0] for _, url in page.links} - seen
        assert all(url.startswith(site) for url in fresh)
        seen |= fresh
        waiting += fresh
    assert kinds == {
        *("", "queues", "queue", "tasks", "task", "dead", "timers", "nodes", "spots", "spot", "do")
    }
    assert "Retried 1" in visit(site + "dead", queue=HOSTILE).press("Retry").text
    assert "Fired the" in visit(site + "timers").follow("Fire now").press("Fire 1 timer").text


@pytest.mark.parametrize(
    ("address", "status", "words"),
    [
        ("nowhere/deep", 404, "no such page"),
        ("queue", 400, "lacks its queue"),
        ("queue?queue=q&span=year", 400, "span must be one of"),
        ("queue?queue=%FF", 400, "not in UTF-8"),
        ("queues?page=x", 400, "page must be a whole number"),
        ("tasks?queue=q&state=lost", 400, "state"),
        ("tasks?queue=q&after=rubbish", 400, "after"),
        ("task?queue=q&key=k&id=1", 404, "no longer has it"),
        ("task?ref=nothing", 404, "no longer has it"),
        ("spot?id=nobody", 404, "no spot with the id nobody"),
        ("nodes?name=gone", 404, "No node named gone"),
        ("do?action=drain&node=gone", 404, "No node named gone"),
        ("do?action=explode&queue=q", 404, "no such action"),
    ],
)
def test_a_wrong_address_is_explained(site, address, status, words):
    page = until(lambda: (page := request(site + address)).status != 200 and page)
    assert page.status == status and words in page.text
