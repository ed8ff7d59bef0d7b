"""In a browser, the pages say what is so, and an operator's jobs can be finished."""

import sqlite3
from contextlib import closing
from datetime import timedelta

from chats import Chat
from helpers import Probe
from playwright.sync_api import expect
from rooms import Room
from web import serving

from tickwright.actors import (
    BacklogWorker,
    CaptureSweeper,
    Outbox,
    OutboxRelay,
    ShardScanner,
    SpotHost,
    TaskContext,
    TaskWorker,
    TtlExpirer,
    task,
)
from tickwright.dashboard import dashboard
from tickwright.messages import Entry, GiveUp, Tick
from tickwright.stores import Folder, Shape, SqliteTable

LONG = "the gateway said " + "no " * 150 + "and meant it"


def refuse(batch):
    raise ConnectionError("refused" if batch.key != "0" else "the odd one")


@task(queue="parts", name="part")
def part(n: int) -> int:
    return n


def test_all_is_well_only_while_health_is(page, system, clock):
    system.backlog.configure("limited", rate=(1, 10**6))
    system.spawn(BacklogWorker("limited", lambda batch: None))
    system.spawn(BacklogWorker("hooks", refuse, backoff=3000))
    fragile = system.spawn(Probe(), name="fragile")
    page.goto("/")
    expect(page.get_by_role("heading", level=1)).to_have_text("All is well")

    def expect_problem(*texts):
        for text in texts:
            expect(page.locator(".verdict")).to_contain_text(text)
            assert text[1:] in " ".join(system.health().problems)

    system.backlog.pause("paused")
    system.backlog.publish_many(Entry(q, str(n)) for q in ("limited", "paused") for n in range(3))
    clock.advance(timedelta(hours=6))
    expect_problem("'limited' has fallen behind", "'paused' has fallen behind")
    system.backlog.publish_many(Entry("hooks", str(n)) for n in range(200))
    system.spots.start("lobby", Room())
    clock.advance(0)
    expect_problem("200 failing tasks", "199 of 200 have ConnectionError", "Spots are parked")
    for _ in range(3):
        fragile.tell(KeyError("oops"))
        clock.advance(15)
    expect_problem("fragile keeps restarting")

    page.get_by_role("link", name="200 failing tasks").click()
    page.locator("td.name a").first.click()
    expect(page.locator("pre").first).to_contain_text("in refuse")
    expect(page.get_by_text("It waits for its next attempt, until")).to_be_visible()


def test_failing_shapes_and_sources_show_as_such(page, system, clock, tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "app.db")) as db, db:
        db.execute("CREATE TABLE logins (id INTEGER PRIMARY KEY, at)")
        db.execute("INSERT INTO logins VALUES (1, 'last Tuesday')")
    tables = {name: SqliteTable(path, name, created="at", unit="s") for name in ("logins", "lost")}
    system.spawn(TtlExpirer([Shape(name, it, ttl=60) for name, it in tables.items()])).ask(Tick())
    source = Folder(tmp_path, "*.txt", print)
    source.pending = lambda *_: 1 / 0
    system.spawn(CaptureSweeper(source, idle_after=0)).ask(Tick())
    system.spawn(SpotHost([Room], durable=True))  # so that the node tells its figures often
    clock.advance(5)
    page.goto("/")
    expect(page.locator(".verdict")).to_contain_text("rows whose time can't be read")
    page.goto("/upkeep")
    rows = page.get_by_role("row")
    expect(rows.filter(has_text="logins degraded")).to_contain_text("can't be read")
    expect(rows.filter(has_text="lost failed")).to_contain_text("has no table")
    expect(rows.filter(has_text="*.txt failed")).to_contain_text("ZeroDivisionError")


def test_dead_letters_from_their_commonest_error_to_their_retry(page, system, clock):
    def bounce(batch):
        raise GiveUp("the oldest" if int(batch.key) < 2 else LONG)

    system.spawn(BacklogWorker("emails", bounce, concurrency=1))
    system.backlog.publish_many(Entry("emails", str(n)) for n in range(19))
    clock.advance(timedelta(days=3))
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/")
    page.get_by_text("17 of 19 have").first.click()
    expect(page.locator("details[open]")).to_contain_text(LONG, use_inner_text=True)
    page.get_by_role("link", name="19 dead letters").click()
    expect(traceback := page.locator("pre")).to_contain_text("in bounce")
    assert traceback.evaluate("it => it.scrollWidth === it.clientWidth")

    system.backlog.configure("emails", rate=(1, 60))
    system.backlog.publish("emails", "19")
    clock.advance(0)
    expect(page.get_by_role("cell", name="18 in all")).to_be_visible()  # only what shows is retried
    page.get_by_role("button", name="Retry").first.click()
    expect(page.get_by_role("status")).to_contain_text("Retried 18 dead letters")
    page.goto("/")
    expect(page.get_by_role("heading", level=1)).to_have_text("1 thing needs attention")


def test_an_order_is_found_as_a_task_or_a_timer_and_followed_to_its_end(page, system, clock):
    system.backlog.publish("emails", "order:7001", tenant="acme")
    system.backlog.publish("emails", "order:7001", tenant="globex")
    system.timers.set("reminders", "order:7001", name="nudge", delay=3600, tenant="acme")
    system.timers.set("reports", "sales", cron="@daily")
    system.spawn(ShardScanner())
    page.goto("/timers")
    page.get_by_label("Only repeating").check()
    page.get_by_role("button", name="Find").click()
    expect(page.locator("td.name")).to_have_text(["sales"])
    page.get_by_label("Only repeating").uncheck()
    page.get_by_label("Name").fill("nudge ")
    page.keyboard.press("Enter")
    expect(page.locator("td.name")).to_contain_text(["order:7001"])

    page.goto("/tasks")
    page.get_by_label("Tenant").fill(" acme ")
    page.get_by_label("Key").fill("x" * 5000)
    page.keyboard.press("Enter")
    expect(page.get_by_role("search").get_by_role("alert")).to_be_visible()
    expect(page.get_by_label("Key")).to_have_value("x" * 5000)
    page.get_by_label("Key").fill(" order:70")
    page.keyboard.press("Enter")
    rows = page.locator("tbody tr")
    expect(rows).to_contain_text(
        ["emails acme waiting for a worker", "nudge reminders"], use_inner_text=True
    )

    clock.advance(3600)
    rows.filter(has_text="for a worker").filter(has_text="reminders").get_by_text("order:").click()
    expect(page.locator("dt")).to_contain_text(["Timer set", "Due"])
    expect(page.get_by_text("Published")).to_have_count(0)
    system.backlog.ack(system.backlog.claim("reminders"))
    expect(page.get_by_role("heading", level=1)).to_have_text("This task has finished")


def test_a_workflow_is_retried_from_its_step_and_sent_its_signal(page, system, clock):
    calls = []

    def charge():
        calls.append("charge")
        if len(calls) == 2:
            raise GiveUp("declined")

    @task(queue="orders", name="checkout")
    def checkout(context: TaskContext, order: int) -> str:
        context.step("reserve", calls.append, "reserve")
        context.step("charge", charge)
        context.gather("parts", [part.bind(n) for n in range(2)])
        return context.receive("paid")["by"]

    system.spawn(TaskWorker([checkout, part]))
    ref = system.enqueue(checkout.bind(7))
    clock.advance(0)
    page.goto("/tasks?queue=orders")
    page.get_by_role("link", name="checkout").click()
    expect(page.locator("[data-key=Arguments]")).to_contain_text('"order": 7')
    expect(page.locator("[data-key=attempts]")).to_contain_text("declined")
    page.get_by_role("button", name="Retry from “charge”").click()
    expect(page.get_by_text("It waits for a signal: paid")).to_be_visible()
    assert calls == ["reserve", "charge", "charge"]
    expect(page.get_by_role("img", name="on the timeline")).to_have_count(4)
    expect(page.get_by_role("link", name="part", exact=True)).to_have_count(2)

    page.get_by_label("Its value").fill("{by: card}")
    page.get_by_role("button", name="Send").click()
    expect(page.locator("form.inline").get_by_role("alert")).to_contain_text("not JSON")
    expect(page.get_by_label("Its value")).to_have_value("{by: card}")
    page.get_by_label("Its value").fill('{"by": "card"}')
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("status")).to_contain_text("“paid” to the task of “checkout”")
    expect(page.get_by_text("It has finished.")).to_be_visible()
    assert ref.result() == "card"


def test_spots_by_tenant_and_type_with_their_logs(page, system, clock):
    system.spawn(SpotHost([Chat], durable=True, resources=[]))
    for tenant in ("acme", "globex"):
        system.spots.ask(f"chat:{tenant}", Chat.say.bind("hello"), start=Chat(), tenant=tenant)
    system.spots.start_many({f"room:{n}": Room() for n in range(60)})
    page.goto("/spots")
    expect(page.get_by_text("These are 50 of 60 parked spots")).to_be_visible()
    page.get_by_role("link", name="Chat", exact=True).click()
    expect(page.locator("td.name")).to_have_text(["chat:acme", "chat:globex"])
    page.get_by_label("Tenant").fill("acme")
    page.keyboard.press("Enter")
    expect(page.locator("td.name")).to_have_count(1)
    page.get_by_role("link", name="chat:acme").click()
    system.spots.ask("chat:acme", Chat.say.bind("again"))
    expect(page.locator("td.item")).to_contain_text(["hello", "again"])


def test_the_outbox_and_a_store_that_was_never_used(new_page, new_system, tmp_path, clock):
    (outbox := Outbox(f"sqlite:///{tmp_path}/app.db")).create()
    system = new_system(outbox=outbox)
    with serving(dashboard(system, authorize=bool)) as url:
        page = new_page(base_url=url)
        page.goto("/")
        expect(page.get_by_role("heading", level=1)).to_have_text("Nothing uses this store yet")
        with closing(sqlite3.connect(tmp_path / "app.db")) as db, db:
            outbox.within(db).publish_many([Entry("q", "cut"), Entry("q", "whole")])
            db.execute("UPDATE tickwright_outbox SET call = substr(call, 1, 30) WHERE id = 1")
        page.goto("/outbox")
        expect(page.locator(".tile").first).to_contain_text("2")
        system.spawn(OutboxRelay(outbox)).ask(Tick())
        page.get_by_text("Discard…").click()
        page.get_by_role("button", name="Discard the call").click()
        expect(page.get_by_role("status")).to_have_text("Discarded the call “1”.")
        page.close()
    assert outbox.stats().refused == 0
