"""Runs the scripts, and tells Redis' errors in our terms."""

import functools
import hashlib
import itertools
import logging
import os
import re
import threading
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any

from redis import exceptions

from ...messages import StoreError, StoreMismatch, StoreUnavailable
from ..contract import FORMAT, OnWake, check_recorded
from ..text import from_bytes
from ..url import StoreUrl
from .clients import Client, connect
from .layout import Layout

log = logging.getLogger("tickwright")

ERRORS = (exceptions.RedisError, exceptions.RedisClusterException, OSError)
_LASTING = re.compile(r"WRONGTYPE|user_script|NOPERM|no permissions|unknown command")
_PASSING = re.compile(r"OOM|maxmemory|MISCONF|NOREPLICAS|READONLY|read only")
# The actions of each script that change nothing, and so do no harm by coming late.
_LOOKS = {
    "timers": ("get", "page", "count"),
    "queues": ("entries", "list", "count"),
    "dead": ("list",),
    "nodes": ("alive",),
    "records": ("read", "spaces"),
    "spots": ("look", "holdings", "page"),
}


@functools.cache
def _script(name: str) -> tuple[str, str]:
    """A script's SHA-1 and text, with each `--use` line replaced by that file."""

    def read(name: str) -> str:
        folder = resources.files(__name__.rpartition(".")[0]) / "lua"
        text = (folder / f"{name}.lua").read_text()
        return re.sub(r"^--use (\w+)$", lambda use: read(use[1]), text, flags=re.MULTILINE)

    text = read(name)
    return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest(), text


class Server:
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self.layout = Layout(url)
        self.sender = os.urandom(4).hex()  # so that we can pass over our own wake-ups
        self._url = url
        self._now = now
        self._on_wake = on_wake
        self._client: Client | None = None
        self._closed = False
        self._lock = threading.Lock()
        self._bell = f"{self.layout.channel}\t{self.sender}".encode()
        self._void = f"void:{self.sender}:%d".encode()
        self._calls = itertools.count()
        self._unanswered = [set[bytes]() for _ in self.layout.lanes]

    def run(self, script: str, lane: int, *args: Any, shards: Sequence[int] = ()) -> Any:
        """Run a script on a lane. See `lua/prelude.lua` for what it is given.

        A write that got no answer may still be on its way, and must not land after this call.
        """
        try:
            client = self._client or self.client()
            if unanswered := tuple(self._unanswered[lane]):
                self._run(client, "void", lane, unanswered, ())
                self._unanswered[lane].difference_update(unanswered)
            woken, result = self._run(client, script, lane, args, shards)
        except ERRORS as error:
            raise self._explain(error) from error
        for index in range(0, len(woken), 2):
            self._on_wake(from_bytes(woken[index]), woken[index + 1])
        return result

    def client(self) -> Client:
        if not self._lock.acquire(timeout=self._url.timeout):
            raise StoreUnavailable(f"{self._url} does not answer")
        try:
            if self._closed:
                raise StoreUnavailable(f"{self._url} has been closed")
            if self._client is None:
                client = connect(self._url)
                try:
                    self._check_servers(client)
                    self._check_recorded(client)
                except BaseException:
                    client.close()
                    raise
                self._client = client
            return self._client
        finally:
            self._lock.release()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            client, self._client = self._client, None
        if client:
            client.close()

    def _run(
        self, client: Client, script: str, lane: int, args: Sequence[Any], shards: Sequence[int]
    ) -> Any:
        roots = self.layout.roots
        root = roots[lane]
        own = root + self._void % next(self._calls)
        keys = [root, own, *[roots[shard] for shard in shards]]
        rest = (len(keys), *keys, self._now() if self._now else b"", self._bell, lane, *args)
        sha, text = _script(script)
        try:
            try:
                return client.execute(root, "EVALSHA", sha, *rest)
            except exceptions.NoScriptError:
                if lane == 0 and script != "open":  # a restart may have taken the data too
                    self._check_recorded(client)
                return client.execute(root, "EVAL", text, *rest)
        except (exceptions.ResponseError, StoreError):  # Redis has answered
            raise
        except BaseException:
            if script not in ("open", "void", "peek") and args[0] not in _LOOKS.get(script, ()):
                self._unanswered[lane].add(own)
            raise

    def _check_servers(self, client: Client) -> None:
        url = self._url
        try:
            infos = client.infos()
        except exceptions.ResponseError as error:
            log.info("can't tell whether %s may evict keys: %s", url, error)
            return
        if not self.layout.clustered and any(info.get("cluster_enabled") for info in infos):
            raise StoreMismatch(
                f"{url} is a node of a Cluster: begin its URL with redis+cluster://"
            )
        policies = {info.get("maxmemory_policy", "noeviction") for info in infos}
        for policy in policies - {"noeviction"}:
            log.warning(
                "%s may evict timers: change its maxmemory-policy from %s to noeviction",
                *(url, policy),
            )

    def _check_recorded(self, client: Client) -> None:
        url, layout = self._url, self.layout
        _, recorded = self._run(
            client, "open", 0, (FORMAT, url.shards, len(layout.lanes), int(url.create)), ()
        )
        if recorded[0] is None:
            raise StoreMismatch(f"{url} has no store with the prefix {url.prefix!r}")
        format, shards, lanes = (from_bytes(field or b"none") for field in recorded)
        check_recorded(url, format, shards, url.shards)
        if lanes != str(len(layout.lanes)):
            raise StoreMismatch(f"{url} was copied to or from a Cluster: use export and import")

    def _explain(self, error: Exception) -> StoreError:
        text = str(error)
        if "<" in text:  # redis-py's repr of a pool or a client, which lists its settings
            text = text[: text.index("<")]
        lasting = _LASTING.search(text) and not _PASSING.search(text)
        return (StoreError if lasting else StoreUnavailable)(f"{self._url}: {text}")
