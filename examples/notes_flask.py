"""Notes that are indexed once their editing has paused, and deleted after 30 days.

    gunicorn notes_flask:app --preload --workers 2 --config python:notes_flask

This module is also gunicorn's configuration, for the two hooks at its end.
"""

import contextlib
import os
import sqlite3

from flask import Flask, request

from tickwright.actors import ActorSystem, BacklogWorker, ShardScanner, TtlExpirer, WsgiMiddleware
from tickwright.stores import Shape, SqliteTable

system = ActorSystem(os.environ.get("TICKWRIGHT_STORE", "sqlite:///notes-jobs.db"))
app = Flask(__name__)
app.wsgi_app = WsgiMiddleware(app.wsgi_app, system)


def query(sql, *parameters):
    with contextlib.closing(sqlite3.connect("notes.db")) as db, db:
        return db.execute(sql, parameters).fetchall()


query(
    "CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, text, edited_at, indexed DEFAULT 0)"
)


@app.put("/notes/<name>")
def edit(name):
    query(
        "INSERT INTO notes (name, text, edited_at) VALUES (?, ?, datetime())"
        " ON CONFLICT DO UPDATE SET text = excluded.text, edited_at = excluded.edited_at",
        *(name, request.get_data(as_text=True)),
    )
    system.timers.set("index", name, delay=1, max_wait=30)
    return {}


@app.get("/notes")
def times_indexed():
    return dict(query("SELECT name, indexed FROM notes"))


def index(batch):
    query("UPDATE notes SET indexed = indexed + 1 WHERE name = ?", batch.key)


def post_fork(server, worker):
    notes = SqliteTable("notes.db", "notes", updated="edited_at")
    system.spawn(ShardScanner())
    system.spawn(BacklogWorker("index", index))
    system.spawn(TtlExpirer([Shape("notes", notes, ttl=30 * 86400)], interval=1))


def worker_exit(server, worker):
    system.stop()
