"""Store URLs. No error here repeats a part of one that could be a password."""

import importlib.util
import os
import re
from collections.abc import Callable
from urllib.parse import parse_qsl, unquote

import attrs

from ..messages import InvalidType, InvalidValue, checks
from .dsn import SCHEME, parse_dsn
from .paths import absolute

MEMORY = ":memory:"

_REDIS = ("redis", "rediss", "unix", "redis+cluster", "rediss+cluster")
_SENTINEL = ("redis+sentinel", "rediss+sentinel")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
# These tune the host's own client, and a URL that it shares with us may have them.
_NOT_FOR_US = (
    "client_name",
    "decode_responses",
    "health_check_interval",
    "max_connections",
    "protocol",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
)
_OTHER_SPELLINGS = {
    "valkey": "redis",
    "valkeys": "rediss",
    "valkey+cluster": "redis+cluster",
    "valkeys+cluster": "rediss+cluster",
    "valkey+sentinel": "redis+sentinel",
    "valkeys+sentinel": "rediss+sentinel",
    "redis+socket": "unix",
    "sqlite+aiosqlite": "sqlite",
    "sqlite+pysqlite": "sqlite",
}
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]*))(?::([0-9]{1,5}))?")
_QUOTING = "In a password, write / ? # as %2F %3F %23"


class SecretUrl(str):
    """One whose `repr` is safe in an error report.

    A PostgreSQL URL with `renew` is made anew for each connection, as its password may rotate.
    """

    renew: Callable[[], str] | None = None

    def __repr__(self) -> str:
        return repr(f"{self.partition('://')[0][:20]}://********")


@attrs.frozen(kw_only=True)
class StoreUrl:
    """Its paths are absolute, so that they mean the same after a `chdir`."""

    scheme: str
    shards: int
    timeout: float
    create: bool = True
    path: str = ""  # of the file or the socket, or the name of Sentinel's master
    synchronous: str = "full"
    addresses: tuple[tuple[str, int], ...] = ()
    db: int = 0
    prefix: str = ""
    credentials: dict[str, str] = attrs.field(factory=dict[str, str], repr=False)
    sentinel_username: str | None = attrs.field(default=None, repr=False)
    sentinel_password: str | None = attrs.field(default=None, repr=False)
    tls: dict[str, str | bool] | None = None
    dsn: str = attrs.field(default="", repr=False)  # for libpq
    server: str = ""  # PostgreSQL's, in words
    schema: str = ""
    connections: int = 4
    role: str = ""
    renew: Callable[[], str] | None = attrs.field(default=None, repr=False)

    @property
    def current_dsn(self) -> str:
        return parse(self.renew()).dsn if self.renew else self.dsn

    @property
    def is_synced(self) -> bool:
        return self.synchronous == "full" and self.path != MEMORY

    def __str__(self) -> str:
        if self.scheme == "postgresql":
            return f"{self.server} (schema {self.schema})" if self.schema else self.server
        where = ",".join(f"{host}:{port}" for host, port in self.addresses)
        return (
            f"SQLite at {self.path}"
            if self.scheme == "sqlite"
            else f"Redis at {where or self.path}"
        )


def scheme_of(url: str) -> str:
    """In its plainest spelling."""
    scheme = url.strip().partition("://")[0].lower()
    return "postgresql" if SCHEME.match(url.strip()) else _OTHER_SPELLINGS.get(scheme, scheme)


def parse(url: object, *, default_schema: str = "tickwright") -> StoreUrl:
    if not isinstance(url, str):
        raise InvalidType(f"store must be a URL as a string, not a {type(url).__name__}")
    text = url.strip()
    scheme, (_, separator, rest) = scheme_of(text), text.partition("://")
    if not separator or scheme not in ("sqlite", "postgresql", *_REDIS, *_SENTINEL):
        raise InvalidValue(
            "store must be a URL that begins with sqlite:///, postgresql://, redis://, rediss://, "
            "unix://, redis+cluster:// or redis+sentinel://"
        )
    place, _, query = rest.partition("?")
    options = dict(parse_qsl(query, keep_blank_values=True))
    shards = _number("shards", options.pop("shards", "16"), 1, 256)
    default_timeout = "5" if scheme == "sqlite" else options.pop("socket_timeout", "5")
    try:
        timeout = checks.seconds("timeout", float(options.pop("timeout", default_timeout)))
    except ValueError:
        raise InvalidValue("timeout in the store URL must be seconds, above 0") from None
    common = StoreUrl(scheme=scheme, shards=shards, timeout=timeout)
    if scheme == "postgresql":
        renew = url.renew if isinstance(url, SecretUrl) else None
        return _postgres(attrs.evolve(common, schema=default_schema, renew=renew), text)
    parsed = (
        _sqlite(common, place, options) if scheme == "sqlite" else _redis(common, place, options)
    )
    if options:
        which = "" if "@" in rest or "password" in query else f": {', '.join(map(repr, options))}"
        raise InvalidValue(
            f"the store URL has options that {scheme}:// doesn't take{which}. {_options_of(scheme)}"
        )
    return parsed


def _options_of(scheme: str) -> str:
    if scheme == "sqlite":
        return "It takes timeout, shards and synchronous"
    names = ["timeout", "shards", "prefix", "db", "username", "password"]
    names += ["sentinel_username", "sentinel_password"] * (scheme in _SENTINEL)
    if scheme.startswith("rediss"):
        return f"It takes {', '.join([*names, *_TLS_FILES])}, ssl_cert_reqs and ssl_check_hostname"
    return f"It takes {', '.join(names)}. For TLS, begin it with rediss"


def _sqlite(url: StoreUrl, place: str, options: dict[str, str]) -> StoreUrl:
    if not place.startswith("/") or place.endswith("/") or "\0" in place:
        raise InvalidValue("a SQLite URL is sqlite:///relative.db or sqlite:////absolute.db")
    level = options.pop("synchronous", "full").lower()
    synchronous = checks.choice("synchronous", level, ("normal", "full"))
    path = MEMORY if place[1:] == MEMORY else os.path.abspath(absolute(place[1:]))
    return attrs.evolve(url, path=path, synchronous=synchronous)


def _postgres(url: StoreUrl, text: str) -> StoreUrl:
    """Its other options are libpq's, and stay as they are spelled."""
    if importlib.util.find_spec("psycopg") is None:
        raise InvalidValue("PostgreSQL needs psycopg: pip install 'tickwright[postgres]'")
    dsn, schema, server, options = parse_dsn(text)
    if schema is not None and not (schema.isprintable() and 0 < len(schema.encode()) <= 63):
        raise InvalidValue("schema must be 1 to 63 bytes, without control codes")
    connections = _number("connections", options.get("connections", "4"), 1, 100)
    url = attrs.evolve(url, role=options.get("role", ""))
    return attrs.evolve(
        url, dsn=dsn, server=server, schema=schema or url.schema, connections=connections
    )


def _redis(url: StoreUrl, place: str, options: dict[str, str]) -> StoreUrl:
    authority, _, path = place.partition("/")
    if "#" in place or "@" in (path if url.scheme != "unix" else ""):
        raise InvalidValue(f"the store URL can't be read. {_QUOTING}")
    user_info, _, hosts = authority.rpartition("@")
    username, _, password = user_info.partition(":")
    credentials = {
        "username": options.pop("username", unquote(username)),
        "password": options.pop("password", unquote(password)),
    }
    prefix = options.pop("prefix", "tickwright")
    if not re.fullmatch(r"[^{}\x00-\x1f\ud800-\udfff]{1,200}", prefix):
        raise InvalidValue("prefix must be 1 to 200 characters, without braces or control codes")
    url = attrs.evolve(
        url,
        prefix=prefix,
        credentials={name: value for name, value in credentials.items() if value},
    )
    if url.scheme.startswith("rediss"):
        url = attrs.evolve(url, tls=_tls(options))
    for name in _NOT_FOR_US:
        options.pop(name, None)
    db, port = path.removesuffix("/"), 6379
    if url.scheme == "unix":
        if hosts or not path:
            raise InvalidValue("a socket's URL is unix:///path/to/redis.sock")
        return attrs.evolve(
            url, path=f"/{unquote(path)}", db=_number("db", options.pop("db", "0"), 0, 9999)
        )
    if url.scheme in _SENTINEL:
        (name, _, db), port = db.partition("/"), 26379
        if not name:
            raise InvalidValue("a Sentinel URL is redis+sentinel://host:port,host:port/name")
        url = attrs.evolve(
            url,
            path=name,
            sentinel_username=options.pop("sentinel_username", None),
            sentinel_password=options.pop("sentinel_password", None),
        )
    addresses = tuple(_address(host, port) for host in hosts.split(","))
    if len(addresses) > 1 and "+" not in url.scheme:
        raise InvalidValue("several hosts need redis+cluster:// or redis+sentinel://")
    if len(addresses) > 1 and not all(hosts.split(",")):
        raise InvalidValue("the store URL's list of hosts has a comma too many")
    if db and options.get("db", db) != db:
        raise InvalidValue("the store URL has two database numbers")
    most = 0 if url.scheme.endswith("cluster") else 9999
    number = _number("the database number", options.pop("db", db or "0"), 0, most)
    return attrs.evolve(url, addresses=addresses, db=number)


def _tls(options: dict[str, str]) -> dict[str, str | bool]:
    files = {name: options.pop(name, "") for name in _TLS_FILES}
    level = options.pop("ssl_cert_reqs", "required").lower().removeprefix("ssl.")
    level = checks.choice(
        "ssl_cert_reqs", level.removeprefix("cert_"), ("none", "optional", "required")
    )
    check = options.pop("ssl_check_hostname", "true").lower()
    checks.choice("ssl_check_hostname", check, _TRUTHS)
    return {
        **{name: absolute(path) for name, path in files.items() if path},
        "ssl_cert_reqs": level,
        "ssl_check_hostname": _TRUTHS[check] and level != "none",
    }


def _address(text: str, default_port: int) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(text)
    if not match or not 0 < int(match[3] or default_port) < 65536:
        raise InvalidValue(f"the store URL's host or port can't be read. {_QUOTING}")
    return match[1] or match[2] or "localhost", int(match[3] or default_port)


def _number(option: str, text: str, least: int, most: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not least <= int(text) <= most:
        raise InvalidValue(f"{option} in the store URL must be a number from {least} to {most}")
    return int(text)
