"""The one string that finds a function task. It is safe in a URL, a shell and a file name.

Its parts are joined by "~": a queue and our id; or with a tenant and a key between those; or a
queue, a tenant and the id that its caller gave.
"""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from ....messages import checks
from ....stores.contract import text
from ....stores.contract.calls import OWN_KEY
from ....stores.contract.store import Store
from ....stores.contract.tasks import TaskRecord
from ....stores.enqueueing import find_at

_is_plain = re.compile(r"[\w.-]*", re.ASCII).fullmatch


class Address(NamedTuple):
    """In the stored form. Without a `key`, the `id` is its caller's."""

    queue: str
    tenant: str
    key: str | None
    id: str

    @classmethod
    def of(cls, queue: str, stored_key: str, id: str, given_id: str | None) -> "Address":
        tenant, _, key = stored_key.partition("\t")
        return cls(queue, tenant, None, given_id) if given_id else cls(queue, tenant, key, id)

    @classmethod
    def given(cls, id: str, queue: str | None, tenant: str, inherited: str = "") -> "Address":
        """From the arguments of `ActorSystem.task`."""
        if queue is None and not tenant and (found := cls._parse(checks.instance("id", id, str))):
            return found
        where = text.stored_name("queue", "default" if queue is None else queue)
        its_tenant = text.stored_name("tenant", tenant or inherited)
        return cls(where, its_tenant, None, text.stored_name("id", id))

    @classmethod
    def _parse(cls, given: str) -> "Address | None":
        parts = [unquote(part, errors="surrogateescape") for part in given.split("~")]
        if any(re.search(r"[\x00-\x1f]", part) for part in parts):
            return None
        match parts:
            case [queue, id]:
                return cls(queue, "", OWN_KEY + id, id)
            case [queue, tenant, id]:
                return cls(queue, tenant, None, id)
            case [queue, tenant, key, id]:
                return cls(queue, tenant, key, id)
            case _:
                return None

    def __str__(self) -> str:
        is_short = not self.tenant and self.key == OWN_KEY + self.id
        parts = (self.queue, self.id) if is_short else (part for part in self if part is not None)
        return "~".join(map(_quoted, parts))

    def find(self, store: Store) -> TaskRecord | None:
        return find_at(store, *self)


def _quoted(part: str) -> str:
    return part if _is_plain(part) else quote(text.to_bytes(part), safe=":").replace("~", "%7E")
