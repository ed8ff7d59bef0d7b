import contextlib
import threading
import uuid

import pytest
from rooms import Bid, Room
from servers import Cluster, Postgres, Redis
from tables import Database

from tickwright.actors import ActorSystem, ManualClock, SpotHost, TtlExpirer
from tickwright.messages import ExpireAll, Shutdown
from tickwright.stores import Shape

pytest_plugins = ["django_sites"]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        if thread.name == "AnyIO worker thread":
            continue  # Starlette's pool is the process's, and keeps an idle thread for a while
        thread.join(5)  # one that a test had abandoned, and has since let go
        assert not thread.is_alive(), f"{thread.name} was left running"


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def stack():
    """Enters a context until the test ends."""
    with contextlib.ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres() as server:
        yield server


@pytest.fixture
def own_redis(tmp_path):
    """A server that the test may break."""
    with Redis(tmp_path) as server:
        yield server


@pytest.fixture
def kind():
    return "sqlite"


@pytest.fixture
def new_store(kind, request, tmp_path):
    """Makes the URL of an empty store. `@all_stores` runs a test on each kind."""

    def make():
        name = uuid.uuid4().hex
        if kind == "sqlite":
            return f"sqlite:///{tmp_path}/{name}.db"
        if kind == "postgres":
            return f"{request.getfixturevalue('postgres_server').url}?schema={name}"
        server = request.getfixturevalue(
            {"redis": "redis_server", "cluster": "redis_cluster"}[kind]
        )
        return f"{server.url}?prefix={name}"

    return make


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def new_system(clock, store, request):
    """Makes systems on one store and one clock, and stops them."""
    if "own_redis" in request.fixturenames:
        request.getfixturevalue("own_redis")  # so that it is still there when they stop
    systems = []

    def make(store=store, **options):
        systems.append(ActorSystem(store, **{"clock": clock} | options).start())
        return systems[-1]

    yield make
    for system in reversed(systems):
        system.stop(5)


@pytest.fixture
def system(new_system):
    return new_system(node="a")


@pytest.fixture
def events(system, clock):
    """`events(Kind)` lists those so far, once the work in flight is done."""
    seen = []
    system.subscribe(seen.append)

    def of_kind(kind):
        clock.advance(0)
        return [event for event in seen if isinstance(event, kind)]

    return of_kind


@pytest.fixture(params=["sqlite", "postgres"])
def db(request, tmp_path):
    if request.param == "sqlite":
        database = Database(str(tmp_path / "app #1?.db"))
    else:
        database = Database(request.getfixturevalue("postgres_server").url)
        database.run("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    with contextlib.closing(database.connection):
        yield database


@pytest.fixture
def expire(system):
    def expire(source, *, batch=1000, dry_run=False, **options):
        ref = system.spawn(TtlExpirer([Shape("s", source, **{"ttl": 3600} | options)], batch=batch))
        report = ref.ask(ExpireAll(dry_run=dry_run))
        ref.ask(Shutdown())
        return report

    return expire


@pytest.fixture
def log():
    return []


@pytest.fixture
def node(new_system, log):
    def start(name, types=(Room,), *, store=None, **options):
        system = new_system(*filter(None, [store]), node=name)
        host = SpotHost(types, durable=True, resources=log, messages=[Bid], **options)
        system.host = system.spawn(host, name="spots")
        return system

    return start
