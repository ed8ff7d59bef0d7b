"""A Django site under its servers: it keeps its connections, and deploys cost no work."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import threading
from collections import Counter

import psycopg
import pytest
from django_sites import CLUB, both_databases, nodes, recipients, with_tasks
from helpers import get, in_thread, until
from servers import Postgres, free_port

from tickwright.actors import ActorSystem

on_postgres = pytest.mark.parametrize("engine", ["postgresql"])
CUT = (
    "SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity"
    " WHERE datname = current_database() AND pid != pg_backend_pid()"
)
SERVERS = {
    "gunicorn": "gunicorn {wsgi} --bind=127.0.0.1:{port}",
    "gunicorn, preloaded": "gunicorn {wsgi} --bind=127.0.0.1:{port} --preload",
    "gunicorn, gevent": "gunicorn {wsgi} --bind=127.0.0.1:{port} --worker-class=gevent",
    "uvicorn": "uvicorn {asgi} --port={port}",
    "uvicorn, two workers": "uvicorn {asgi} --port={port} --workers=2",
    "nine workers": "gunicorn {wsgi} --bind=127.0.0.1:{port} --workers=9",
}


def serve(project, server, port, *options):
    apps = {"wsgi": "shop.wsgi", "asgi": "shop.asgi:application"}
    if project.source == CLUB:
        apps = {"wsgi": "club.servers:wsgi", "asgi": "club.servers:asgi"}
    return project.start("-m", *SERVERS[server].format(port=port, **apps).split(), *options)


def query(project, sql):
    is_file = project.store.startswith("sqlite")
    connection = (
        sqlite3.connect(project.folder / "app.sqlite3", timeout=30)
        if is_file
        else psycopg.connect(project.store, autocommit=True)
    )
    with contextlib.closing(connection):
        return [first for first, *_ in connection.execute(sql).fetchall()]


def count(club, beginning):
    return sum(name.startswith(beginning) for name in query(club, "SELECT name FROM club_member"))


def shell(club, code):
    return club.manage("shell", "-v0", "-c", f"from club.tasks import *\n{code}").strip()


def dead(project):
    with ActorSystem(project.store) as system:
        return sum(queue.dead for queue in system.backlog.stats().values())


@pytest.fixture
def club(club):
    club.manage("migrate", "--run-syncdb")
    return club


@pytest.fixture
def postgres_server(stack):
    """Of its own, as these tests count all its connections."""
    return stack(Postgres())


@with_tasks
@pytest.mark.parametrize("server", list(SERVERS)[:-1])
def test_a_server_is_a_node_before_any_request_and_finishes_its_tasks(club, server):
    shell(club, "enrol_and_wait.enqueue('a')")
    process = serve(club, server, port := free_port())
    until(lambda: count(club, "began"))
    assert until(lambda: get(f"http://127.0.0.1:{port}")) == "1 members"
    process.terminate()
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(1.5)
    (club.folder / "go").touch()
    process.wait(30)
    assert (count(club, "began"), count(club, "ended"), nodes(club)) == (1, 1, [])


@with_tasks
def test_any_other_process_that_is_a_node_finishes_while_thread_pools_work(club):
    code = """
import threading, time
from pathlib import Path
from tickwright.hosts.django import start
start()
enrol_and_wait.enqueue("a")
while not Member.objects.exists():
    time.sleep(0.02)
threading.Thread(target=lambda: time.sleep(0.5) or Path("go").touch(), daemon=True).start()
"""
    shell(club, code)
    assert (count(club, "began"), count(club, "ended")) == (1, 1)


def test_a_preloaded_gunicorns_new_workers_are_nodes_after_a_reload(club):
    shell_code = "from tickwright.hosts.django import system; system.timers.stats()"
    club.manage("shell", "-c", shell_code)
    process = serve(club, "gunicorn, preloaded", free_port())
    before = until(lambda: nodes(club))
    process.send_signal(signal.SIGHUP)
    until(lambda: set(nodes(club)) - set(before))


def test_a_script_that_loads_the_application_is_no_node(club):
    code = "import club.servers, threading; print(threading.active_count())"
    assert club.start("-c", code).communicate(timeout=60)[0] == "1\n"


@with_tasks
def test_a_task_that_every_stop_cuts_short_is_named_and_its_starts_are_counted(club):
    club.environment["TICKWRIGHT"] = json.dumps({"STOP_TIMEOUT": 0})
    id = shell(club, "print(enrol_and_wait.enqueue('a').id)")
    for starts in (1, 2, 3):
        process = serve(club, "gunicorn", free_port())
        until(lambda starts=starts: count(club, "began") == starts)
        if starts < 3:
            process.terminate()
            process.wait(30)
    with ActorSystem(club.store) as system:
        (problem,) = until(lambda: [p for n in system.nodes.list() for p in n.health.problems])
    assert f"({id}) has started 3 times" in problem and "--max-requests" in problem
    assert shell(club, f"print(enrol_and_wait.get_result('{id}').attempts)") == "3"


@with_tasks
@both_databases
def test_a_task_past_its_timeout_is_cancelled_and_signalled_as_failed(club):
    ids = shell(club, "print(hang.enqueue().id, dawdle.enqueue().id)").split()
    node = club.start(CLUB / "manage.py", "tickwright", "run")
    until(lambda: all(count(club, name) for name in ("dawdled", "cancelled", "hang FAILED")))
    node.terminate()
    assert node.wait(30) == 0
    assert sorted(query(club, "SELECT name FROM club_member"))[1:] == [
        "dawdle FAILED",
        "dawdled",
        "hang FAILED",
    ]
    read = f"print(hang.get_result('{ids[0]}').errors[0].exception_class.__name__)"
    assert shell(club, read) == "TimeoutError"
    backlog, queue = ("tickwright", "backlog"), "tasks.hurried.default"
    club.environment["COLUMNS"] = "200"
    assert "club.tasks.dawdle" in club.manage(*backlog, "dead", queue)
    assert "1 retried" in club.manage(*backlog, "retry", queue, ids[1])


@with_tasks
@pytest.mark.parametrize(
    ("options", "default", "mail"),
    [([], 4, 4), (["--queues", "mail", "--concurrency", "2"], 0, 2)],
)
def test_concurrency_counts_for_a_node(club, options, default, mail):
    shell(
        club,
        "for queue in ['default', 'mail'] * 10:\n"
        "    enrol_and_wait.using(queue_name=queue).enqueue(queue)",
    )
    club.start(CLUB / "manage.py", "tickwright", "run", *options)
    until(lambda: count(club, "began") >= default + mail)
    with ActorSystem(club.store) as system:
        until(lambda: sum(q.leased_keys for q in system.backlog.stats().values()) == default + mail)
    assert count(club, "began") == default + mail
    (club.folder / "go").touch()
    until(lambda: count(club, "ended") == (20 if default else 10))
    assert count(club, "ended mail") == 10


@with_tasks
@on_postgres
def test_tasks_run_again_after_a_cut_of_all_connections(club):
    shell(club, "for number in range(5): enrol_and_wait.enqueue(number)")
    club.start(CLUB / "manage.py", "tickwright", "run")
    until(lambda: count(club, "began") == 5)
    query(club, CUT)
    (club.folder / "go").touch()
    until(lambda: count(club, "ended") == 5)
    assert dead(club) == 0


@with_tasks
@on_postgres
def test_a_task_that_gets_no_connection_waits_and_spends_no_attempt(club, postgres_server):
    postgres_server.run("CREATE ROLE app LOGIN IN ROLE test")
    entry = json.loads(club.environment["DATABASE"]) | {"USER": "app"}
    club.environment |= {"DATABASE": json.dumps(entry)}
    club.start(CLUB / "manage.py", "tickwright", "run")
    until(lambda: nodes(club))
    shell(club, "enrol.enqueue('warm')")
    until(lambda: count(club, "warm"))
    postgres_server.run("ALTER ROLE app CONNECTION LIMIT 1")
    club.environment |= {"DATABASE": json.dumps(entry | {"USER": "test"})}
    result = shell(club, "print(charge_and_enrol.enqueue().id)")
    assert until(lambda: "work waits for the database" in club.manage("tickwright", "status"), 60)
    postgres_server.run("ALTER ROLE app CONNECTION LIMIT -1")
    until(lambda: count(club, "charge_and_enrol SUCCESSFUL"))  # though its timeout has long passed
    assert shell(club, f"print(charge_and_enrol.get_result('{result}').attempts)") == "1"
    assert (club.folder / "charges").read_text() == "x"


@with_tasks
@on_postgres
@pytest.mark.parametrize("has_pool", [False, True])
def test_background_work_leaves_nine_workers_room(club, has_pool):
    entry = json.loads(club.environment["DATABASE"]) | {"OPTIONS": {"pool": has_pool}}
    club.environment["DATABASE"] = json.dumps(entry)
    serve(club, "nine workers", port := free_port())
    until(lambda: len(nodes(club)) == 9, 60)
    shell(club, "for number in range(150): enrol_and_wait.enqueue(number)")
    used = "SELECT count(*) FROM pg_stat_activity WHERE datid IS NOT NULL"
    until(lambda: query(club, used)[0] >= 70, 60)
    pages = [in_thread(get, f"http://127.0.0.1:{port}") for _ in range(40)]
    assert all(page.result(30).endswith("members") for page in pages)
    (club.folder / "go").touch()
    until(lambda: count(club, "ended") == 150, 60)
    assert (count(club, "began"), dead(club)) == (150, 0)


@pytest.mark.thorough
@on_postgres
@pytest.mark.parametrize("server", ["nine workers", "uvicorn"])
def test_the_shop_through_a_deploy_and_a_cut_of_its_connections(shop, server):
    shop.manage("migrate", "--run-syncdb")
    outcomes, closing, pages = Counter(), threading.Event(), threading.Lock()
    is_cut = False

    def order_until_closing():
        while not closing.wait(0.005):
            with pages:
                was_cut, address = is_cut, f"{outcomes.total()}@example.com"
                answer = get(f"{shop.url}/orders", "POST", f"email={address}&card=good".encode())
                has_failed = "<h1>Shop" not in (answer or "")
                outcomes["cut" if was_cut or is_cut else "failed" if has_failed else "taken"] += 1

    def take_some_orders():
        before = outcomes["taken"]
        until(lambda: outcomes["taken"] > before + 30, 60)

    process = serve(shop, server, shop.port)
    until(lambda: get(shop.url), 60)
    customers, old = in_thread(order_until_closing), set(until(lambda: nodes(shop)))
    take_some_orders()
    if server == "uvicorn":  # as behind a load balancer
        serve(shop, server, port := free_port())
        until(lambda: get(f"http://127.0.0.1:{port}"))
        with pages:
            shop.url = f"http://127.0.0.1:{port}"
    process.send_signal(signal.SIGTERM if server == "uvicorn" else signal.SIGHUP)
    until(lambda: (now := nodes(shop)) and not old.intersection(now), 60)
    take_some_orders()
    is_cut = True
    assert query(shop, CUT)[0] > 3
    with pages:
        is_cut = False
    take_some_orders()
    closing.set(), customers.result()
    orders = sorted(query(shop, "SELECT email FROM shop_order"))
    until(lambda: recipients(shop) == orders, 60)
    assert (outcomes["failed"], dead(shop)) == (0, 0) and len(orders) >= outcomes["taken"]
