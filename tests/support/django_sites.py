"""Real Django projects, each in processes of its own."""

import contextlib
import email
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import uuid

import django
import pytest
from helpers import ROOT, get
from servers import free_port

from tickwright.actors import ActorSystem

CLUB, SHOP = ROOT / "tests/django_project", ROOT / "examples/shop"
both_databases = pytest.mark.parametrize("engine", ["sqlite3", "postgresql"])
with_tasks = pytest.mark.skipif(django.VERSION < (6,), reason="django.tasks came with Django 6")


class Project(contextlib.ExitStack):
    def __init__(self, source, folder, store, **environment):
        super().__init__()
        self.source, self.folder, self.store = source, folder, store
        self.environment = os.environ | {"PYTHONPATH": str(source), "HOME": str(folder)}
        self.environment |= environment

    def manage(self, *words, fails=False):
        with self.start(self.source / "manage.py", *words, stderr=subprocess.STDOUT) as process:
            printed = process.communicate(timeout=100)[0]
        assert bool(process.returncode) == fails, printed
        return printed

    def start(self, *words, stderr=subprocess.DEVNULL):
        process = subprocess.Popen(
            [sys.executable, *map(str, words)],
            cwd=self.folder,
            env=self.environment,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            start_new_session=True,
        )
        self.enter_context(process)
        self.callback(lambda: process.poll() is None and os.killpg(process.pid, signal.SIGKILL))
        return process


@pytest.fixture
def engine():
    return "sqlite3"


@pytest.fixture
def database(engine, request, tmp_path):
    """Its entry in `DATABASES`, and the store that it makes the default."""
    entry = {"ENGINE": f"django.db.backends.{engine}", "NAME": f"{tmp_path}/app.sqlite3"}
    if engine == "sqlite3":
        return entry, f"sqlite:///{tmp_path}/tickwright.sqlite3"
    server, name = request.getfixturevalue("postgres_server"), f"d{uuid.uuid4().hex}"
    server.run(f"CREATE DATABASE {name}")
    entry |= {"NAME": name, "HOST": "127.0.0.1", "PORT": server.port, "USER": "test"}
    return entry | {"PASSWORD": "a@b/c d&%"}, server.url.removesuffix("postgres") + name


@pytest.fixture
def club(database, tmp_path):
    entry, store = database
    with Project(CLUB, tmp_path, store, DATABASE=json.dumps(entry)) as project:
        yield project


@pytest.fixture
def shop(database, tmp_path):
    (entry, store), port = database, free_port()
    address = "PORT" in entry and f"host=127.0.0.1 port={entry['PORT']} user=test"
    environment = {"SHOP_DATA": str(tmp_path), "SHOP_PORT": str(port)}
    environment["SHOP_DATABASE"] = f"{address} dbname={entry['NAME']}" if address else ""
    source = shutil.copytree(SHOP, tmp_path / "source")
    with Project(source, tmp_path, store, **environment) as project:
        project.port, project.url = port, f"http://127.0.0.1:{port}"
        yield project


def order(shop, address, card="good"):
    """Whether the order was taken, or None if no answer came."""
    with contextlib.suppress(http.client.HTTPException):
        answer = get(f"{shop.url}/orders", "POST", f"email={address}&card={card}".encode())
        return answer and answer != "402"


def recipients(shop):
    sent = (path.read_text() for path in (shop.folder / "sent").iterdir())
    return sorted(email.message_from_string(text)["To"] or "" for text in sent)


def nodes(project):
    with ActorSystem(project.store) as system:
        return [node.name for node in system.nodes.list()]
