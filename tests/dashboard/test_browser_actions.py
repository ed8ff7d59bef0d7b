"""In a browser, a button does only what was meant."""

import pytest
from playwright.sync_api import expect
from rooms import Room
from web import bury

from tickwright.messages import DashboardAction, Entry


def after_a_refresh(page):
    for _ in range(2):  # the first may have been on its way, and the second is asked for after it
        with page.expect_response(lambda response: response.request.url.startswith(page.url)):
            pass
    with page.expect_request(lambda request: request.url.startswith(page.url)):
        pass


def middle_of(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_limit_is_refused_as_typed_and_lifted_only_when_asked(page, system):
    system.backlog.configure("q", rate=(2, 60))
    system.backlog.publish_many(Entry("q", str(n)) for n in range(30))
    page.goto("/queue?queue=q")
    rate, seconds = page.get_by_label("Rate", exact=True), page.get_by_label("Rate: seconds")
    for tasks, span, why in ("slow", "60", "'slow'"), ("2", "0,5", "'0,5'"), ("", "", "is blank"):
        rate.fill(tasks)
        seconds.fill(span)
        page.get_by_role("button", name="Save").click()
        expect(page.locator("form.settings").get_by_role("alert")).to_contain_text(why)
        after_a_refresh(page)
        assert (rate.input_value(), seconds.input_value()) == (tasks, span)
        assert system.backlog.settings("q").rate == (2, 60) and page.url.endswith("/queue?queue=q")

    page.get_by_role("link", name="Lift").click()
    expect(page.get_by_text("30 unfinished tasks")).to_be_visible()
    assert system.backlog.settings("q").rate
    page.get_by_role("button", name="Lift").click()
    expect(page.get_by_role("status")).to_have_text("Lifted “rate” of the queue “q”.")
    assert system.backlog.settings("q").rate is None

    page.get_by_label("Running", exact=True).press_sequentially("12")
    system.backlog.configure("q", tenant_running=3)
    after_a_refresh(page)
    page.keyboard.type("3\n")
    expect(page.get_by_role("status")).to_have_text("Saved the settings of the queue “q”.")
    settings = system.backlog.settings("q")
    assert (settings.running, settings.tenant_running) == (123, 3)


def test_a_timer_stays_under_the_pointer_and_firing_asks_first(page, system):
    for delay, key in enumerate(["first", "meant", "third"], 100):
        system.timers.set("q", key, delay=delay)
    page.goto("/timers")
    place = middle_of(page.get_by_role("row").filter(has_text="meant").get_by_text("Fire now"))
    page.mouse.move(*place)
    system.timers.cancel("q", "first")
    system.timers.set("q", "third", delay=1)
    system.timers.set("q", "newcomer", delay=2)
    expect(page.get_by_text("newcomer")).to_be_visible()
    expect(page.get_by_text("Rows are held in place")).to_be_visible()
    expect(page.get_by_role("row").filter(has_text="first").get_by_text("Fire now")).to_be_hidden()

    page.mouse.dblclick(*place)
    expect(page.get_by_role("heading")).to_have_text("Fire 1 timer?")
    assert len(system.timers.list()) == 3
    page.get_by_role("button", name="Fire 1 timer").dblclick()
    notice = "Fired the timer “timer” of the key “meant” in the queue “q”."
    expect(page.get_by_role("status")).to_have_text(notice)
    assert [timer.key for timer in system.timers.list()] == ["third", "newcomer"]

    system.timers.set("q", "newcomer", delay=0)
    page.get_by_role("button", name="Update").click()
    expect(page.get_by_role("row").nth(1)).to_contain_text("newcomer")


def test_a_timer_whose_last_task_waits_is_not_said_to_fire(page, system):
    system.timers.set("q", "beat", every=60)
    page.goto("/timers")
    page.get_by_text("Fire now").click()
    system.timers.flush("q", "beat")
    page.get_by_role("button", name="Fire 1 timer").click()
    expect(page.get_by_role("alert")).to_contain_text("last task is still waiting")
    expect(page.get_by_role("status")).to_have_count(0)
    assert system.backlog.stats()["q"].depth == 1


def test_retry_takes_the_group_under_the_pointer_once(page, system, events):
    for key, error in {"a": "timeout", "b": "timeout", "c": "already charged"}.items():
        bury(system, "q", key, error)
    page.goto("/dead?queue=q")
    place = middle_of(page.get_by_role("row").filter(has_text="timeout").get_by_text("Retry"))
    page.mouse.move(*place)
    for key in "defg":
        bury(system, "q", key, "already charged")
    expect(page.get_by_role("row").filter(has_text="already charged")).to_contain_text("5")
    page.mouse.click(*place)
    expect(page.get_by_role("status")).to_have_text(
        "Retried 2 dead letters of the error “timeout” in the queue “q”."
    )
    page.mouse.click(*place, click_count=2)  # which is now the other group's place
    after_a_refresh(page)
    assert {task.error for task in system.backlog.dead("q")} == {"already charged"}
    assert [event.count for event in events(DashboardAction)] == [2]


def test_pause_hits_its_tenant_and_its_notice_pushes_nothing(page, system):
    sizes = {"big": 30, "meant": 20} | {f"t{n}": 5 for n in range(10)} | {"tiny": 1}
    system.backlog.publish_many(Entry("q", "k", tenant=t) for t in sizes for _ in range(sizes[t]))
    page.goto("/queue?queue=q")
    row = page.get_by_role("row").filter(has_text="meant")
    row.scroll_into_view_if_needed()
    top = row.evaluate("row => row.getBoundingClientRect().top + scrollY")
    row.get_by_role("button").hover()
    place = middle_of(row.get_by_role("button"))
    system.backlog.publish_many([Entry("q", "k", tenant="t0")] * 772)
    expect(page.get_by_role("row").filter(has_text="t0")).to_contain_text("777")
    page.mouse.dblclick(*place)
    expect(page.get_by_role("status")).to_have_text("Paused the tenant “meant” in the queue “q”.")
    assert system.backlog.settings("q").paused_tenants == ("meant",)
    second = page.get_by_role("row").filter(has_text="big")
    assert second.evaluate("row => row.getBoundingClientRect().top + scrollY") == pytest.approx(top)

    page.get_by_label("Any other tenant").fill(" tiny ")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("“tiny”")
    assert system.backlog.settings("q").paused_tenants == ("meant", "tiny")


def test_a_selection_holds_the_refresh_and_a_label_is_its_action(page, system):
    page.goto("/queue?queue=q")
    page.get_by_role("button", name="Pause", exact=True).dblclick()
    expect(page.get_by_role("status")).to_have_text("Paused the queue “q”.")
    after_a_refresh(page)
    assert system.backlog.settings("q").paused
    system.backlog.resume("q")
    expect(page.get_by_role("status")).to_have_count(0, timeout=5000)  # long before it would fade

    pause = page.get_by_role("button", name="Pause", exact=True)
    expect(pause).to_be_enabled()
    page.locator("main").select_text()
    expect(page.get_by_text("The refresh is held while text is selected")).to_be_visible()
    selected = page.evaluate("getSelection().toString()")
    system.backlog.pause("q")
    system.backlog.publish_many(Entry("q", "k", tenant=str(n)) for n in range(9))
    after_a_refresh(page)
    assert page.evaluate("getSelection().toString()") == selected
    pause.click()
    expect(page.get_by_role("status")).to_have_text("The queue “q” was paused already.")
    assert system.backlog.settings("q").paused


def test_the_last_node_is_not_drained_and_a_drain_is_undone(page, system, node, clock):
    node("x")
    clock.advance(1)
    system.spots.start("lobby", Room())
    page.goto("/nodes?name=x")
    page.get_by_text("Drain").click()
    expect(page.get_by_text("No other node takes spots of the type “Room”")).to_be_visible()
    expect(page.locator("main").get_by_role("button")).to_have_count(0)

    other = node("y")
    clock.advance(5)
    page.reload()
    other.stop()
    page.get_by_role("button", name="Drain the node “x”").click()
    expect(page.get_by_role("alert")).to_contain_text("No other node takes")
    assert [it.draining for it in system.nodes.list()] == [False]

    node("z")
    clock.advance(5)
    page.get_by_text("Drain…").click()
    page.get_by_role("button", name="Drain the node “x”").click()
    expect(page.get_by_role("status")).to_have_text("Drained the node “x”: 1 spot moved.")
    page.get_by_role("button", name="Undo the drain").click()
    expect(page.get_by_text("Drain…")).to_be_visible()
    assert system.spots.move("lobby", "x") == "x"


@pytest.mark.parametrize("address", ["/tasks", "/tasks?queue=small"])
def test_the_tasks_page_keeps_its_queue_while_you_type(page, system, address):
    system.backlog.publish("small", "k")
    page.goto(address)
    page.get_by_label("Key").fill("half a wor")
    queue, cancel = page.get_by_label("Queue"), page.get_by_text("Cancel all that match")
    before = queue.input_value(), [it.get_attribute("href") for it in cancel.all()]
    system.backlog.publish_many(Entry("big", str(n)) for n in range(99))
    bury(system, "worst", "k", "boom")
    after_a_refresh(page)
    assert (queue.input_value(), [it.get_attribute("href") for it in cancel.all()]) == before
    assert len(before[1]) == ("small" in address)
    expect(page.get_by_label("Key")).to_have_value("half a wor")
