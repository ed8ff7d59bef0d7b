"""Settings as Django projects really have them."""

import json

import pytest
from django_sites import CLUB, nodes, with_tasks
from helpers import Gate, until
from servers import Postgres, Proxy, pgbouncer

from tickwright.actors import ActorSystem

on_postgres = pytest.mark.parametrize("engine", ["postgresql"])
RELAY_ONE = """
import time
from django.db import transaction
from tickwright.hosts.django import outbox, start, system
start()
with transaction.atomic():
    outbox.publish("nobody's", "k")
transaction.commit()
while not system.backlog.stats():
    time.sleep(0.02)
print(system.health().status)
"""


def change_database(club, **changes):
    club.environment["DATABASE"] = json.dumps(json.loads(club.environment["DATABASE"]) | changes)


def shell(club, code):
    return club.manage("shell", "-v0", "-c", code).strip()


@pytest.fixture
def club(club):
    club.manage("migrate", "--run-syncdb")
    return club


@on_postgres
@pytest.mark.parametrize(
    "changes",
    [
        {"OPTIONS": {"sslmode": None}},
        {"OPTIONS": {"server_side_binding": True, "prepare_threshold": 0}},
        {"OPTIONS": {"options": "-c default_transaction_isolation=serializable"}},
        {"OPTIONS": {"pool": True}},
        {"AUTOCOMMIT": False},
    ],
    ids=str,
)
def test_the_store_and_the_relay_work_with_it(club, changes):
    change_database(club, **changes)
    assert shell(club, RELAY_ONE) == "ok"


def test_a_role_is_assumed_behind_a_pooler(club, stack):
    server = stack(Postgres())
    server.run("CREATE ROLE app SUPERUSER")
    port = int(stack(pgbouncer(server, connections=5)).split(":")[-1].split("/")[0])
    entry = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "test"}
    change_database(club, **entry, HOST="127.0.0.1", PORT=port, OPTIONS={"assume_role": "app"})
    club.manage("migrate", "--run-syncdb")
    assert shell(club, RELAY_ONE) == "ok"
    owners = "SELECT DISTINCT tableowner FROM pg_tables WHERE schemaname = 'tickwright'"
    assert server.run(owners) == [("app",)]


@on_postgres
def test_django_is_asked_for_each_connections_parameters(club):
    code = """
from django.db import connection
from django.db.backends.postgresql.base import DatabaseWrapper as Backend
from tickwright.hosts.django import system

def names():
    sql = "FROM pg_stat_activity WHERE datname = current_database() AND pid != pg_backend_pid()"
    cursor = connection.cursor()
    cursor.execute(f"SELECT application_name, pg_terminate_backend(pid, 5000) {sql}")
    return [name for name, _ in cursor.fetchall()]

plain = Backend.get_connection_params
for token in ("first", "second"):
    Backend.get_connection_params = lambda self, it=token: plain(self) | {"application_name": it}
    system.backlog.publish("q", "k")
    print(*names())
"""
    assert shell(club, code).split() == ["first", "second"]


@with_tasks
@on_postgres
def test_to_read_a_result_commits_nothing(club):
    change_database(club, AUTOCOMMIT=False)
    code = """
from django.db import transaction
from club.tasks import *
from tickwright.hosts.django import outbox
Member.objects.create()
count.enqueue().refresh()
print(Member.objects.count(), outbox.stats().waiting)
transaction.rollback()
print(Member.objects.count(), outbox.stats().waiting)
"""
    assert shell(club, code).split() == ["1", "0", "0", "0"]


@on_postgres
def test_the_relay_leaves_a_connection_that_has_gone_silent(club, postgres_server, stack):
    proxy, direct = stack(Proxy(postgres_server.port)), dict(club.environment)
    change_database(club, PORT=proxy.port)
    club.start(CLUB / "manage.py", "tickwright", "run")
    until(lambda: nodes(club))
    club.environment = direct
    with Gate() as silence, ActorSystem(club.store) as system:

        def swallow_one_look(request):
            if b"tickwright_outbox" in request:
                proxy.fault = lambda request: None
                silence()

        proxy.fault = swallow_one_look
        silence.wait()
        shell(club, "from tickwright.hosts.django import outbox; outbox.publish('q', 'k')")
        until(system.backlog.stats)


def test_on_sqlite_a_transaction_that_reads_first_is_safe_from_our_writes(club):
    code = """
import sqlite3
from django.db import connection, transaction
with transaction.atomic():
    try:
        sqlite3.connect(connection.settings_dict["NAME"], timeout=0).execute("BEGIN IMMEDIATE")
    except sqlite3.OperationalError:
        print("the other writer waits")
"""
    assert shell(club, code) == "the other writer waits"
    change_database(club, OPTIONS={"transaction_mode": "DEFERRED"})
    assert '"transaction_mode": "IMMEDIATE"' in club.manage("check", fails=True)


def test_the_mail_backend_for_tests_is_no_sign_of_a_test(club):
    code = """
from django.core.mail.backends.locmem import EmailBackend
from tickwright.hosts.django import system
EmailBackend()
system.timers.set("q", "k", delay=60)
"""
    shell(club, code)
    with ActorSystem(club.store) as system:
        assert system.timers.get("q", "k")


def test_an_error_report_hides_the_stores_password(club):
    club.environment["TICKWRIGHT"] = json.dumps({"STORE": "redis://:hunter2@127.0.0.1:1/0"})
    code = """
import sys
from django.views.debug import ExceptionReporter
report = ExceptionReporter(None, KeyError, KeyError(), None, is_email=True)
print(report.get_traceback_text(), report.get_traceback_html())
"""
    printed = shell(club, code)
    assert printed.count("redis://********") == 2 and "hunter2" not in printed


def test_with_no_node_up_the_outbox_is_counted_everywhere(club):
    code = """
from django.test import Client
from django.contrib.auth.models import User
from tickwright.hosts.django import outbox, system
from tickwright.hosts.django.models import OutboxCall
system.timers.stats()
for number in range(50):
    outbox.publish("q", str(number))
OutboxCall.objects.update(made_at=0)
print(system.health().problems)
client = Client(HTTP_HOST="127.0.0.1")
client.force_login(User.objects.create(is_superuser=True, username="a"))
while "50 calls wait in the outbox" not in client.get("/ops/jobs/").content.decode():
    pass
"""
    assert "50 calls wait in the outbox" in shell(club, code)
    assert "Outbox  50 waiting" in club.manage("tickwright", "status")
    assert "50 calls wait in the outbox" in club.manage("tickwright", "health", fails=True)
