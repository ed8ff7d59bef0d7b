"""Seeing and steering the backlog from the command, and in the metrics."""

import json

import prometheus_client
import pytest
from helpers import command, slow_on_each_store

from tickwright.actors import PrometheusCollector


@pytest.fixture
def run(store):
    def run(*words, fails=False):
        result = command(*words, "--store", store)
        assert result.returncode == fails, result.stderr
        return json.loads(result.stdout) if "--json" in words else result.stdout + result.stderr

    return run


@slow_on_each_store
def test_steering_a_queue_and_following_a_task(run, new_system):
    id = run("backlog", "publish", "q", "[red]k", "--payload", "[1]", "--header", "a=b=c").strip()
    found = run(
        "backlog",
        "configure",
        "q",
        "--rate",
        "5/m",
        "--fair",
        "--keep-done",
        "1h",
        "--running",
        "2",
        "--json",
    )
    assert (found["rate"], found["fair"], found["keep_done"], found["running"]) == (
        [5, 60],
        True,
        3600,
        2,
    )
    assert run("backlog", "configure", "q", "--running", "none", "--json") == found | {
        "running": None
    }
    assert "tenant 't'" in run("backlog", "pause", "q", "--tenant", "t")
    assert "Paused: 1 of the tenants of q" in run("status")
    assert run("backlog", "resume", "q", "--tenant", "t", "--json")["paused_tenants"] == []
    assert list(run("backlog", "settings", "--json")) == ["q"]
    assert "[red]k" in run("backlog", "list", "q", "--state", "waiting")
    assert run("backlog", "get", "q", "[red]k", id, "--json")["headers"] == {"a": "b=c"}
    assert run("backlog", "cancel", "q", "[red]k", id, "--json") == {"cancelled": True}
    assert "cancelled" in run("backlog", "wait", "q", "[red]k", id, fails=True)
    assert [task["id"] for task in run("backlog", "list", "q", "--json")["tasks"]] == [id]
    assert [minute["published"] for minute in run("backlog", "history", "q", "--json")] == [1]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("configure q --rate 100", "like 100/1s"),
        ("configure q --running many", "whole number"),
        ("list q --state stuck", "'waiting', 'running'"),
        ("get q k id", "no task 'id'"),
        ("publish q k --header a", "like request=r1"),
    ],
)
def test_a_mistake_is_named(run, system, words, cause):
    system.backlog.publish("q", "another")
    assert cause in run("backlog", *words.split(), fails=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_declaring_timers_from_a_file(run, system, tmp_path, encoding):
    timers = [
        {"queue": "q", "key": "é", "every": "1h"},
        {"queue": "q", "key": "b", "cron": "@daily"},
    ]
    (file := tmp_path / "timers.json").write_text(json.dumps(timers, ensure_ascii=False), encoding)
    assert run("timers", "declare", "g", file, "--json") == {"declared": 2}
    before = system.timers.get("q", "é")
    after = run(
        "timers",
        "set",
        "q",
        "é",
        "--every",
        "1h",
        "--if-exists",
        "update",
        "--header",
        "a=b",
        "--json",
    )
    assert (after["due_at"], after["headers"]) == (before.due_at.isoformat(), {"a": "b"})
    file.write_text('[{"queue": "q", "key": "b", "evry": 1}]')
    assert "'evry'" in run("timers", "declare", "g", file, fails=True)


def test_limits_and_pauses_are_metrics(system):
    system.backlog.configure("q", rate=(30, 60), running=4)
    system.backlog.pause("q")
    registry = prometheus_client.CollectorRegistry()
    registry.register(PrometheusCollector(system))
    found = [
        registry.get_sample_value(f"tickwright_queue_{name}", {"queue": "q"} | labels)
        for name, labels in [
            ("paused", {}),
            ("limit", {"limit": "rate"}),
            ("limit", {"limit": "running"}),
        ]
    ]
    assert found == [1, 0.5, 4]
