"""Real projects, each in processes of its own. Django 6 needs Python 3.12, and CI has both."""

import json
import os
import re
import signal
import threading
import time

import django
import pytest
from django_sites import CLUB, ROOT, Project, both_databases, nodes, order, recipients, with_tasks
from helpers import get, in_thread, until
from servers import free_port

from tickwright.actors import ActorSystem

IN_THE_SHELL = """
import threading
from tickwright.hosts.django import outbox, system
for number in range(18):
    outbox.publish("plain" if number % 2 else "async", str(number), "a name")
print(threading.active_count(), system.stats())
"""
GUNICORN_HOOK = """
def post_worker_init(worker):
    from tickwright.hosts.django import start
    start()
"""


@both_databases
def test_under_djangos_test_runner(club):
    printed = club.manage("test", "club.cases", "--noinput")
    assert "Ran 32 tests" in printed and ("skipped" in printed) == (django.VERSION < (6,))
    assert not (club.folder / "tickwright.sqlite3").exists()


@both_databases
def test_a_node_by_command_and_no_other(club, engine, request):
    club.manage("migrate", "--run-syncdb")
    assert club.manage("shell", "-c", IN_THE_SHELL).endswith("1 {}\n")
    assert "18 waiting" in club.manage("tickwright", "outbox", "status")

    node = club.start(CLUB / "manage.py", "tickwright", "run", "--node", "n")
    with ActorSystem(club.store) as system:
        history = system.backlog.history
        until(lambda: sum(it.done for queue in ("plain", "async") for it in history(queue)) == 18)
    if engine == "postgresql":  # none of Django's stays
        sql = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND application_name = ''"
        run = request.getfixturevalue("postgres_server").run
        until(lambda: run(sql, club.store.rpartition("/")[2]) == [(0,)])
    shown = json.loads(club.manage("tickwright", "status", "--json", "--settings=club.settings"))
    assert [each["name"] for each in shown["nodes"]] == ["n"]
    node.terminate()
    assert node.wait(30) == 0 and nodes(club) == []


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"STOR": "x"}, "each key must be one of 'STORE'"),
        ({"STORE": "mysql://x"}, "must be a URL that begins with"),
        ({"SETUP": "club.background.set_up"}, "SETUP must be the dotted path of a function"),
    ],
)
def test_a_wrong_setting_is_named_by_the_checks(club, setting, cause):
    club.environment["TICKWRIGHT"] = json.dumps(setting)
    assert cause in club.manage("check", fails=True)


@pytest.mark.parametrize(
    ("engine", "options"), [("sqlite3", ["--preload"]), ("postgresql", ["--threads=2"])]
)
def test_under_gunicorn(shop, options):
    shop.manage("migrate", "--run-syncdb")
    if "--preload" not in options:
        (shop.folder / "gunicorn.conf.py").write_text(GUNICORN_HOOK)
    bind = f"--bind=127.0.0.1:{shop.port}"
    server = shop.start("-m", "gunicorn", "shop.wsgi", bind, "--workers=2", *options)
    until(lambda: len(nodes(shop)) == 2)
    assert not [name for name in nodes(shop) if f"-{server.pid}-" in name]
    assert order(shop, "a@example.com") and not order(shop, "b@example.com", "declined")
    until(lambda: "sent" in get(shop.url))
    server.terminate()
    assert (server.wait(30), nodes(shop), recipients(shop)) == (0, [], ["a@example.com"])


def test_under_the_reloader(shop):
    shop.start(shop.source / "manage.py")
    (first,) = until(lambda: nodes(shop))
    background = shop.source / "shop/background.py"
    until(lambda: background.touch() or time.sleep(0.2) or first not in nodes(shop))
    until(lambda: len(nodes(shop)) == 1 and order(shop, "a@example.com"))
    until(lambda: "a@example.com" in recipients(shop))


@both_databases
@pytest.mark.thorough
def test_the_shop_through_rollbacks_and_kills(shop):
    outcomes, closing = {}, threading.Event()

    def shop_until_closing():
        while not closing.wait(0.01):
            card = "good" if len(outcomes) % 3 else "declined"
            address = f"{card}{len(outcomes)}@example.com"
            outcomes[address] = order(shop, address, card)

    customers = in_thread(shop_until_closing)
    for kills in range(3):
        server, taken = shop.start(shop.source / "manage.py"), sum(map(bool, outcomes.values()))
        until(lambda taken=taken: sum(map(bool, [*outcomes.values()])) > taken + 15, 60)
        if kills < 2:
            os.killpg(server.pid, signal.SIGKILL)
    closing.set(), customers.result()
    listing = "from shop.models import Order; print(*Order.objects.values_list('email', flat=True))"
    orders = sorted(shop.manage("shell", "-c", listing).splitlines()[-1].split())
    until(lambda: recipients(shop) == orders)
    assert {address for address, taken in outcomes.items() if taken} <= set(orders)
    assert False in outcomes.values() and not any("declined" in address for address in orders)


@with_tasks
def test_the_manuals_first_task(tmp_path):
    """Each block that begins with a file's name is added to that file."""
    page = (ROOT / "docs/django.md").read_text()
    with Project(tmp_path, tmp_path, f"sqlite:///{tmp_path}/tickwright.sqlite3") as project:
        assert project.start("-m", "django", "startproject", "mysite", ".").wait() == 0
        for name, code in re.findall(r"```py\n# (\S+)\n(.*?)```", page, re.DOTALL):
            with (tmp_path / name).open("a") as file:
                file.write(f"\n{code}")
        project.manage("migrate")
        project.manage("shell", "-c", re.search(r'shell -c "(.*)"', page)[1])
        project.environment["PYTHONUNBUFFERED"] = "1"
        server = project.start("manage.py", "runserver", free_port())
        assert "Hello, Ada\n" in server.stdout
        assert "Ran 1 test" in project.manage("test")
