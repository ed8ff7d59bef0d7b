"""URLs, paths, zones and times as people already have them."""

import contextlib
import json
import sqlite3
import subprocess

import pytest
from helpers import all_stores, command
from servers import Redis, free_port

from tickwright.actors import ActorSystem
from tickwright.messages import InvalidValue, StoreUnavailable


@pytest.mark.parametrize(
    "url",
    [
        "redis://{}/3?socket_timeout=3",
        "redis://{}/3?health_check_interval=20&decode_responses=True",
        "redis://{}/3/",
        "valkey://{}/3",
    ],
)
def test_a_url_that_the_host_uses_too(new_system, own_redis, url):
    new_system(url.format(f"127.0.0.1:{own_redis.port}")).timers.set("q", "k", delay=9)
    assert new_system(f"{own_redis.url}/3").timers.get("q", "k")


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis://127.0.0.1:1?read_timeout=3", "It takes timeout, shards, prefix"),
        ("redis://127.0.0.1:1?ssl=true", "begin it with rediss"),
        ("rediss://127.0.0.1:1?ssl_cert_reqs=never", "'none', 'optional', 'required'"),
    ],
)
def test_a_refused_url_says_what_to_write(url, advice):
    with pytest.raises(InvalidValue, match=advice):
        ActorSystem(url)


def test_tls_options_as_in_redis_py(new_system, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "ca.pem", free_port()
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=other"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    files = ("--tls-cert-file", certificate, "--tls-key-file", key)
    with Redis(tmp_path, "--tls-port", port, *files, "--tls-auth-clients", "no"):
        url = f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
        with pytest.raises(StoreUnavailable, match="mismatch"):
            new_system(url).timers.stats()
        for option in ("ssl_check_hostname=false", "ssl_cert_reqs=CERT_NONE"):
            (system := new_system(f"{url}&{option}")).timers.set("q", "k", delay=9)
            system.stop()


def test_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    with contextlib.closing(sqlite3.connect(tmp_path / "app.db")) as db:
        db.executescript("CREATE TABLE t (at); INSERT INTO t VALUES ('2020-01-01')")
    store = ("--store", "sqlite:///~/jobs.db")
    for words in (
        ("timers", "set", "q", "k", "--delay", "1h", *store),
        ("export", "~/all.jsonl", *store),
        ("import", "~/all.jsonl", *store),
        ("ttl", "~/app.db", "t", "--created", "at", "--ttl", "1d"),
    ):
        assert command(*words).stderr == ""
    assert {path.name for path in tmp_path.iterdir()} == {"app.db", "jobs.db", "all.jsonl"}


def test_zones_and_aliases_in_any_case(system):
    system.timers.set("q", "a", cron="@DAILY", tz="utc")
    system.timers.set("q", "b", cron="@Weekly", tz="europe/berlin")
    stored = sorted((timer.cron, timer.tz) for timer in system.timers.list())
    assert stored == [("@daily", "UTC"), ("@weekly", "Europe/Berlin")]
    with pytest.raises(InvalidValue, match="'@hourly'"):
        system.timers.set("q", "c", cron="@reboot")


def test_a_time_without_a_zone_is_refused_with_what_to_type(store):
    told = command("timers", "set", "q", "k", "--at", "2032-05-06T07:30", "--store", store).stderr
    assert "2032-05-06T07:30:00Z" in told and "tzinfo" not in told


@all_stores
def test_an_import_counts_what_it_has_added(system, tmp_path):
    where = {"queue": "q", "key": "k", "due_at": "2030-01-01T00:00Z"}
    entries = [
        {"type": "entry", "id": "copied", "payload": job, **where} for job in ("mow", "rake")
    ]
    timers = [{"type": "timer", "payload": job, **where} for job in ("first", "last")]
    lines = [{"type": "tickwright", "format": 1}, *entries, *timers]
    (path := tmp_path / "edited.jsonl").write_text("\n".join(map(json.dumps, lines)))
    of_timers = {"timer": 1, "timer that repeats an earlier line": 1}
    assert system.transfer.load(path) == {"entry": 2, **of_timers}
    assert system.transfer.load(path) == {"entry that exists": 2, "timer that exists": 2}
    assert [task.payload for task in system.backlog.claim("q")] == ["mow", "rake"]
    assert [timer.payload for timer in system.timers.list()] == ["last"]
