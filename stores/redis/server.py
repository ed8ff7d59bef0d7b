"""Runs the scripts, and tells Redis' errors in our terms."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Generator, Sequence
from typing import Any

from redis import exceptions

from ...messages import StoreError, StoreMismatch, StoreUnavailable
from ...messages.locks import new_reentrant_lock
from ..contract.store import FORMAT, IF_NO_STORE, check_recorded
from ..contract.text import from_bytes
from ..contract.wakeups import OnWake, deliver
from ..migrations.redis import upgrade
from ..url import StoreUrl
from .clients import Client, connect
from .layout import Layout
from .scripts import NEED_ROOM, may_come_late, script_named

log = logging.getLogger("tickwright")

ERRORS = (exceptions.RedisError, OSError)
_LASTING = re.compile(r"WRONGTYPE|user_script|NOPERM|no permissions|unknown command")
_PASSING = re.compile(r"OOM|maxmemory|MISCONF|NOREPLICAS|READONLY|read only")


class Server:
    def __init__(self, url: StoreUrl, now: Callable[[], int] | None, on_wake: OnWake) -> None:
        self.layout = Layout(url)
        self.sender = os.urandom(4).hex()  # so that we can pass over our own wake-ups
        self._url = url
        self._now = now
        self._on_wake = on_wake
        self._client: Client | None = None
        self._closed = False
        self._lock = new_reentrant_lock()  # which knows its owner, unlike a plain one
        self._ids: dict[int, bytes] = {}  # of the lanes that have been opened
        self.times_emptied = 0
        self._refusing = self._warned = False
        self._wake_prefix = f"{self.layout.channel}\t{self.sender}".encode()
        self._void = f"void:{self.sender}:%d".encode()
        self._calls = itertools.count()
        self._unanswered = [set[bytes]() for _ in self.layout.lanes]

    def run(self, script: str, lane: int, *args: Any, shards: Sequence[int] = ()) -> Any:
        """Run a script on a lane. See `lua/prelude.lua` for what it is given.

        A write that got no answer may still be on its way, and must not land after this call.
        """
        try:
            client = self._client or self.client()
            if lane not in self._ids:
                self._open(client, lane)
            if unanswered := tuple(self._unanswered[lane]):
                self._run(client, "void", lane, unanswered, ())
                self._unanswered[lane].difference_update(unanswered)
            woken, result = self._run(client, script, lane, args, shards)
        except ERRORS as error:
            self._refusing |= isinstance(error, exceptions.ResponseError) and script in NEED_ROOM
            raise self._explain(error) from error
        for index in range(0, len(woken), 2):
            deliver(self._on_wake, from_bytes(woken[index]), woken[index + 1])
        return result

    @property
    def troubled(self) -> bool:
        return bool(self.times_emptied) or self._refusing

    def probe(self) -> None:
        for lane in self.layout.lanes:
            if self.run("probe", lane) != self._ids[lane]:  # as after FLUSHALL
                with self._in_our_terms():
                    self._open(self.client(), lane)
        with self._in_our_terms():
            self._check_servers(self.client())  # whose settings may have changed
        self._refusing = False
        if self.times_emptied:
            raise StoreError(
                f"{self._url} came back empty, and what it held is lost: check its persistence, "
                "and restart this process so that it sets its timers again"
            )

    def warn_of_no_wake_ups(self) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "%s gives no wake-ups, so work waits for the next poll: allow this user PUBLISH "
                "and SUBSCRIBE on the channel %s",
                *(self._url, self.layout.channel),
            )

    def client(self) -> Client:
        # `KeyboardInterrupt` can come right after any call, so the lock is taken inside the `try`.
        try:
            if not self._lock.acquire(timeout=self._url.timeout):
                raise StoreUnavailable(f"{self._url} does not answer")
            if self._closed:
                raise StoreUnavailable(f"{self._url} has been closed")
            if self._client is None:
                client = connect(self._url)
                try:
                    self._check_servers(client)
                    self._open(client, 0)
                except BaseException:
                    client.close()
                    raise
                self._client = client
            return self._client
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # it was never taken
                pass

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
        rest = (len(keys), *keys, self._now() if self._now else b"", self._wake_prefix, lane, *args)
        sha, text = script_named(script)
        try:
            try:
                return client.execute(root, "EVALSHA", sha, *rest)
            except exceptions.NoScriptError:
                if script not in ("open", "upgrade"):  # a restart may have taken the data too
                    self._open(client, lane)
                return client.execute(root, "EVAL", text, *rest)
        except (exceptions.ResponseError, StoreError):  # Redis has answered
            raise
        except BaseException:
            if not may_come_late(script, args):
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
        for info in infos:
            policy = str(info.get("maxmemory_policy"))
            if policy.startswith("allkeys") and info.get("maxmemory"):
                raise StoreMismatch(
                    f"{url} would evict timers and tasks once it is full: "
                    f"set its maxmemory-policy to noeviction, in place of {policy}"
                )

    def _open(self, client: Client, lane: int) -> None:
        """Make or upgrade the store if need be, and note whether the lane is the same as before."""
        url, layout = self._url, self.layout
        args = (os.urandom(8).hex(), FORMAT, url.shards, len(layout.lanes), int(url.create))
        id, may_wake, is_old, *recorded = self._run(client, "open", lane, args, ())[1]
        if lane == 0:
            self._check_recorded(*recorded)
        if is_old:

            def run(its_lane: int, *args: Any) -> Any:
                return self._run(client, "upgrade", its_lane, args, layout.shards_of(its_lane))[1]

            upgrade(url, run, layout.lanes, may_wait=self._now is None)
        if self._ids.get(lane, id) != id:
            self.times_emptied += 1
            if self.times_emptied == 1:
                log.error("%s came back empty: what it held is lost", url)
        self._ids[lane] = id
        if not may_wake:
            self.warn_of_no_wake_ups()

    def _check_recorded(self, *recorded: bytes | None) -> None:
        url = self._url
        if recorded[0] is None:
            raise StoreMismatch(f"{url} has no store with the prefix {url.prefix!r}{IF_NO_STORE}")
        format, shards, lanes = (from_bytes(field or b"none") for field in recorded)
        check_recorded(url, format, shards, url.shards)
        if lanes != str(len(self.layout.lanes)):
            raise StoreMismatch(f"{url} was copied to or from a Cluster: use export and import")

    @contextlib.contextmanager
    def _in_our_terms(self) -> Generator[None]:
        try:
            yield
        except ERRORS as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> StoreError:
        text = str(error)
        if "<" in text:  # redis-py's repr of a pool or a client, which lists its settings
            text = text[: text.index("<")]
        lasting = _LASTING.search(text) and not _PASSING.search(text)
        return (StoreError if lasting else StoreUnavailable)(f"{self._url}: {text}")
