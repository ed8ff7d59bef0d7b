"""Which keys a listing or a purge is about."""

from typing import NamedTuple


class Scope(NamedTuple):
    """Narrows to a queue, and to a tenant or one of its keys. None matches all."""

    queue: str | None = None
    tenant: str | None = None
    key: str | None = None  # with its tenant, as everywhere

    prefix: str = ""  # of the tenant's keys, without a `key`. Only listings take one.

    def in_each_spelling(self) -> list["Scope"]:
        """A key that needs one escape is stored all in ASCII, and so is its beginning."""
        escaped = self._replace(prefix=self.prefix.encode("unicode_escape").decode())
        return [self] if self.prefix.isascii() else [self, escaped]

    def covers(self, queue: str, key: str) -> bool:
        return (
            self.queue in (None, queue)
            and self.key in (None, key)
            and (self.tenant is None or key.startswith(f"{self.tenant}\t{self.prefix}"))
        )
