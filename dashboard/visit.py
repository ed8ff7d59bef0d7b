"""A request and its answer, in the terms of no web framework, and the links between pages.

All pages lie side by side and link to each other relatively, so they work under any prefix. Users'
text is only ever in a query, where no server or browser takes it for a path.
"""

import re
from collections.abc import Mapping
from typing import Self
from urllib.parse import parse_qsl, urlencode

import attrs

from ..messages import InvalidValue

MOST_FORM_BYTES = 100_000  # the largest names the tasks to cancel


class Fields(dict[str, str]):
    """Those of a query or a form."""

    @classmethod
    def parse(cls, encoded: bytes) -> Self:
        try:
            return cls(parse_qsl(encoded.decode(), keep_blank_values=True, errors="surrogatepass"))
        except UnicodeError:
            raise InvalidValue("the address or the form is not in UTF-8") from None

    @classmethod
    def of(cls, encoded: str) -> Self:
        return cls.parse(encoded.encode(errors="surrogatepass"))

    def __missing__(self, name: str) -> str:
        raise InvalidValue(f"the address lacks its {name}")

    def filled(self, name: str) -> str | None:
        """None also for a field that was left blank."""
        return self.get(name) or None

    def stripped(self, name: str) -> str | None:
        """Without the spaces that come with what is pasted."""
        return self.get(name, "").strip() or None

    def whole(self, name: str, label: str = "") -> int | None:
        digits = self._matching(name, label, r"\d{1,18}", "a whole number, such as 1500")
        return None if digits is None else int(digits)

    def number(self, name: str, label: str = "") -> float | None:
        digits = self._matching(name, label, r"\d{0,18}\.?\d{1,18}", "a number, such as 60 or 0.5")
        return None if digits is None else float(digits)

    def _matching(self, name: str, label: str, pattern: str, expected: str) -> str | None:
        """A comma is refused, as it may stand for a point or for thousands."""
        if (typed := self.stripped(name)) and not re.fullmatch(pattern, typed):
            raise InvalidValue(f"{label or name} must be {expected}, not {typed[:40]!r}.")
        return typed


@attrs.frozen(kw_only=True)
class Visit:
    """A request that `authorize` has let in. `by` is the name that it gave."""

    method: str
    page: str
    query: bytes
    body: bytes
    host: str
    origin: str | None
    fetch_site: str | None
    by: str | None

    @property
    def is_reading(self) -> bool:
        return self.method in ("GET", "HEAD")

    @property
    def is_from_own_page(self) -> bool:
        # Browsers send Sec-Fetch-Site over HTTPS and to loopback. A proxy can't falsify it by
        # rewriting Host.
        if self.fetch_site is not None:
            return self.fetch_site == "same-origin"
        return self.origin in (f"http://{self.host}", f"https://{self.host}")


@attrs.frozen
class Answer:
    status: int
    headers: Mapping[str, str]
    body: bytes = b""


def encoded(fields: Mapping[str, object]) -> str:
    """Fields that are None are left out."""
    given = {name: str(value) for name, value in fields.items() if value is not None}
    return urlencode(given, errors="surrogatepass")


def link(page: str, /, **fields: object) -> str:
    return f"./{page}?{query}" if (query := encoded(fields)) else f"./{page}"


def split_link(address: str) -> tuple[str, Fields]:
    page, _, query = address.removeprefix("./").partition("?")
    return page, Fields.of(query)
