"""Real servers on free loopback ports, and a proxy that can misbehave."""

import contextlib
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest
import redis
from helpers import until
from redis.backoff import NoBackoff
from redis.retry import Retry


def free_port():
    """From below the range that the system hands to outgoing connections."""
    while True:
        port = random.SystemRandom().randrange(15_000, 32_000)
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


class Redis:
    def __init__(self, folder, *options, config=None):
        assert shutil.which("redis-server"), "redis-server is missing: `make redis` installs it"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.folder = folder / f"redis-{self.port}"
        self.folder.mkdir()
        (self.folder / "redis.conf").write_text(config or 'save ""\n')
        self._command = ["redis-server", self.folder / "redis.conf", *map(str, options)]
        self._command += ["--bind", "127.0.0.1", "--port", str(self.port), "--dir", self.folder]
        self.client = redis.Redis("127.0.0.1", self.port, protocol=2, retry=Retry(NoBackoff(), 0))
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        assert self.process.poll() is None, "redis-server did not start"
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.kill()


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, *options):
        super().__init__()
        self.nodes, buses = [], []
        for index in range(3):
            buses.append(free_port())
            clustered = ("--cluster-enabled", "yes", "--cluster-port", buses[-1])
            node = self.enter_context(Redis(folder, *clustered, *options))
            slots = (index * 16384 // 3, (index + 1) * 16384 // 3 - 1)
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
            for other, bus in zip(self.nodes, buses, strict=False):
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", other.port, bus)
            self.nodes.append(node)
        self.url = "redis+cluster://" + ",".join(f"127.0.0.1:{node.port}" for node in self.nodes)
        until(self.is_ready)

    def is_ready(self):
        states = [node.client.execute_command("CLUSTER", "INFO") for node in self.nodes]
        return all(b"cluster_state:ok" in state and b"slots_ok:16384" in state for state in states)


class Postgres(contextlib.ExitStack):
    """The newest that Debian has installed, or the one in the folder `POSTGRES_BIN`.

    The server refuses to run as root, so it then runs as Debian's user for it.
    """

    def __init__(self, *, durable=False, standby_of=None, **settings):
        super().__init__()
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if folder := os.environ.get("POSTGRES_BIN"):
            found = [Path(folder) / "initdb"]
        if not found:
            assert not os.environ.get("CI"), "PostgreSQL is missing"
            pytest.skip("PostgreSQL is missing: apt-get install postgresql")
        self.port, self._programs = free_port(), found[-1].parent
        self.url = f"postgresql://test@127.0.0.1:{self.port}/postgres"
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        user = "postgres" if os.geteuid() == 0 else None
        if user:
            shutil.chown(self.folder, user)
        quiet = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
        self.quietly = {"user": user, "cwd": self.folder, **quiet}
        options = ["-U", "test", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        program = "pg_basebackup" if standby_of else "initdb"
        if standby_of:
            options = ["-d", standby_of.url, "-R", "--checkpoint=fast", "--no-sync"]
        command = [self._programs / program, "-D", "data", *options]
        subprocess.run(command, check=True, **self.quietly)
        settings = {"timezone": "Asia/Tokyo", "fsync": durable} | settings
        self._options = [f"--{name}={value}" for name, value in settings.items()]
        self.start()
        self.callback(self.kill)

    def start(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port)]
        command = [self._programs / "postgres", "-D", "data", *address, "-k", "", *self._options]
        self.process = subprocess.Popen(command, **self.quietly)
        ready = [self._programs / "pg_isready", *address, "-U", "test", "-d", "postgres"]
        until(lambda: subprocess.run(ready, **self.quietly).returncode == 0, 60)

    def kill(self):
        """As in a crash: the next start recovers from the log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def shut_down(self):
        """In good order, so that a standby has all of its log."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    def promote(self):
        assert self.run("SELECT pg_promote()") == [(True,)]

    def dump(self, schema):
        """As plain statements, without comments and psql's own commands."""
        command = [self._programs / "pg_dump", self.url, "-n", schema, "--inserts", "--no-owner"]
        lines = subprocess.check_output(command, text=True).splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith(("--", "\\", "\n")))

    def run(self, sql, *values):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(sql, values or None)
            return cursor.description and cursor.fetchall()


@contextlib.contextmanager
def pgbouncer(server, *, connections):
    """Yields the URL of a pooler in transaction mode."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
    if not program:
        assert not os.environ.get("CI"), "PgBouncer is missing"
        pytest.skip("PgBouncer is missing: apt-get install pgbouncer")
    port = free_port()
    (server.folder / f"{port}.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={server.port} user=test\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {connections}\n"
        "server_round_robin = 1\n"
    )
    with subprocess.Popen([program, f"{port}.ini"], **server.quietly) as pooler:
        try:
            until(lambda: _listens(port))
            yield f"postgresql://test@127.0.0.1:{port}/postgres"
        finally:
            pooler.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Proxy:
    """Forwards to a port. `fault(request)` may return "before" or "after" to cut the connection
    before the request is passed on, or in place of its reply.
    """

    def __init__(self, port):
        self.fault = self.on_reply = lambda data: None
        self._target = ("127.0.0.1", port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self._sockets = set()
        self._accepting = threading.Thread(target=self._accept, daemon=True)
        self._accepting.start()

    def fail_nth(self, number, when):
        """Fail one script call, counted from 0. Returns the list that counts them."""
        calls = []

        def fault(request):
            if b"EVAL" in request:
                calls.append(request)
                if len(calls) == number + 1:
                    return when() if callable(when) else when

        self.fault = fault
        return calls

    def point_at(self, port):
        """For new connections, as when a name is given to another server."""
        self._target = ("127.0.0.1", port)

    def cut(self):
        self._close(*self._sockets.copy())

    def _accept(self):
        while True:
            try:
                client, _ = self._listener.accept()
            except OSError:
                return
            try:
                server = socket.create_connection(self._target)
            except OSError:
                client.close()
                continue
            self._sockets |= {client, server}
            muted = threading.Event()
            for ends in ((client, server, muted, True), (server, client, muted, False)):
                threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, muted, requests):
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                fault = (self.fault if requests else self.on_reply)(data)
                if fault == "before" or (muted.is_set() and not requests):
                    break
                if fault == "after":
                    muted.set()
                sink.sendall(data)
        self._close(source, sink)

    def _close(self, *sockets):
        for each in sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
            self._sockets.discard(each)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._close(self._listener)
        self._accepting.join()  # it may be in the middle of taking a connection
        self.cut()
