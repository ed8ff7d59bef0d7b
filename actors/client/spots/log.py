"""`Log`, and its forms among a spot's fields.

In a durable spot's checkpoint it is `{"$log": {"name", "first", "end"}}`, and the store has its
items. Anywhere else it is `{"$log": {"first", "items"}}`. A plain list is read as one too.
"""

import json
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

from ....messages import InvalidType, InvalidValue, checks
from ....stores.contract import text
from ...runtime.waiting.twins import twin
from ...runtime.waiting.waits import run_blocking

if TYPE_CHECKING:
    from ..codec import Codec

T = TypeVar("T")

TAG = "$log"
_PLAIN = "$plain"  # around another field's value that would look like a log
_RECENT = 64  # of its last items stay in memory once they are stored
_RECENT_BYTES = 8192  # for each


class Log(Generic[T]):
    """A spot's field for a long list that grows at its end, such as a conversation.

    A checkpoint writes only what was appended, and a move or a wake reads no item. Declare it as
    `history: Log[Turn] = attrs.Factory(Log)`. It begins with these `items`.
    """

    __slots__ = ("_items",)

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._items = Items()
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return self._items.end - self._items.first

    def __repr__(self) -> str:
        return f"<Log of {len(self):,} items>"

    def append(self, item: T) -> None:
        """Add an `item` at the end. Don't change it afterwards: a log keeps it as it was.

        Raises:
            InvalidValue: It would not come back equal as the declared type, or is over 1 MiB.
        """
        items = self._items
        items.unstored[items.end] = items.type.dump(item) if items.type else item
        items.end += 1

    def trim(self, n: int) -> None:
        """Drop the oldest `n` items, or all if it has fewer. The next one then has the index 0."""
        items = self._items
        first = min(items.first + checks.whole("n", n, 0, 2**62), items.end)
        for number in range(items.first, first) if items.shelf is None else ():
            items.unstored.pop(number, None)
        items.first = first

    @twin
    async def tail(self, n: int) -> list[T]:
        """The last `n` items, oldest first. It raises as `read` does."""
        items = self._items
        start = max(items.end - checks.whole("n", n, 0, 2**62), items.first)
        return await items.read(range(start, items.end), items.type and items.type.load)

    @twin
    async def read(self, start: int = 0, stop: int | None = None) -> list[T]:
        """The items from `start` up to `stop`, as in a slice of a list.

        Raises:
            StoreUnavailable: They are in the store, which is down.
            Deadlock: It could block the loop of coroutine handlers. Await `read.aio` there.
        """
        checks.instance("start", start, int)
        checks.instance("stop", stop or 0, int)
        items = self._items
        numbers = range(items.first, items.end)[start:stop]
        return await items.read(numbers, items.type and items.type.load)


class ItemType(NamedTuple):
    codec: "Codec"
    hint: Any

    def dump(self, item: object) -> str:
        try:
            data = self.codec.encode(item, self.hint)
        except Exception as error:
            why = self.codec.explain(error)
            raise InvalidValue(f"this item of a Log can't be stored: {why}") from None
        return text.dump_named("this item of a Log", data)

    def load(self, stored: str) -> Any:
        try:
            return self.codec.decode(text.load(stored), self.hint)
        except Exception as error:
            why = self.codec.explain(error)
            raise InvalidValue(f"an item of this Log can't be decoded here: {why}") from None


class Shelf(Protocol):
    """Where the store has a durable spot's logs. The coroutines await only `Wait`s."""

    async def check_reader(self) -> None: ...
    async def fetch(self, log: str, numbers: range, then: Callable[[list[str]], T]) -> T: ...


class Items:
    """A log's insides. Its spot's turns add to `unstored`, and the keeper takes from that."""

    __slots__ = ("end", "first", "name", "recent", "shelf", "stored", "type", "unstored")

    def __init__(self) -> None:
        self.first = self.end = 0  # an item keeps its number through a trim
        self.unstored: dict[int, Any] = {}  # as JSON, once it has a `type`
        self.type: ItemType | None = None
        self.name = ""  # in the store
        self.shelf: Shelf | None = None
        self.stored = 0  # those below are on the shelf
        self.recent: Mapping[int, str] = {}  # never changed, but replaced

    def give_type(self, kind: ItemType) -> None:
        if self.type is None:
            self.unstored = {number: kind.dump(item) for number, item in self.unstored.items()}
        self.type = kind

    def note_stored(self, end: int) -> None:
        if numbers := range(self.stored, end):
            self._remember({number: self.unstored[number] for number in numbers[-_RECENT:]})
            self.stored = end
            for number in numbers:
                del self.unstored[number]

    async def read(self, numbers: range, load: Callable[[str], Any] | None) -> list[Any]:
        if self.shelf:
            await self.shelf.check_reader()
        if load is None:
            return [self.unstored[number] for number in numbers]
        at_hand = [self.unstored.get(number) or self.recent.get(number) for number in numbers]
        missing = [number for number, it in zip(numbers, at_hand, strict=True) if it is None]

        def with_fetched(fetched: list[str]) -> list[Any]:
            start = missing[0] - numbers.start if missing else 0
            at_hand[start : start + len(fetched)] = fetched
            if fetched:
                self._remember(dict(zip(numbers[start:], fetched, strict=False)))
            return [load(stored or "") for stored in at_hand]

        if not missing:
            return with_fetched([])
        if self.shelf is None:
            raise InvalidValue("this Log's items are in a store, and its spot doesn't run there")
        return await self.shelf.fetch(self.name, range(missing[0], missing[-1] + 1), with_fetched)

    def _remember(self, more: Mapping[int, str]) -> None:
        known, wanted = {**self.recent, **more}, range(self.end - _RECENT, self.end)
        self.recent = {n: it for n in wanted if (it := known.get(n)) and len(it) <= _RECENT_BYTES}


class StoredLog(NamedTuple):
    name: str
    first: int
    end: int

    @classmethod
    def of(cls, data: Any) -> "StoredLog | None":
        """From any field's JSON."""
        match data:
            case {"$log": {"name": str(name), "first": int(first), "end": int(end)}}:
                return cls(name, first, end)
            case _:
                return None

    def dump(self) -> dict[str, Any]:
        return {TAG: self._asdict()}


def _has_our_tags(data: Any) -> bool:
    return type(data) is dict and (TAG in data or _PLAIN in data)


def as_plain(data: Any) -> Any:
    """For the JSON of a field that is no log."""
    return {_PLAIN: data} if _has_our_tags(data) else data


def from_plain(data: Any) -> Any:
    return data[_PLAIN] if _has_our_tags(data) and _has_our_tags(data.get(_PLAIN)) else data


def item_hint(hint: Any) -> Any | None:
    """None unless a field of that type is a `Log`."""
    if (typing.get_origin(hint) or hint) is Log:
        return (typing.get_args(hint) or (Any,))[0]
    if any(item_hint(inner) is not None for inner in typing.get_args(hint)):
        raise InvalidType(f"a Log must be a field by itself, and not lie within {hint}")
    return None


def items_of(log: object, kind: ItemType) -> Items:
    items: Items = checks.instance("its value", log, Log)._items  # pyright: ignore
    items.give_type(kind)
    return items


def with_its_items(items: Items) -> dict[str, Any]:
    found = run_blocking(items.read(range(items.first, items.end), json.loads))
    return {TAG: {"first": items.first, "items": found}}


def log_from(data: Any, kind: ItemType) -> Log[Any]:
    items = items_of(log := Log[Any](), kind)
    if stored := StoredLog.of(data):
        items.name, items.first, items.end = stored
        items.stored = items.end
        return log
    as_list: Any = {TAG: {"first": 0, "items": data}}
    whole = as_list if type(data) is list else data
    if (found := inline_items(whole)) is None:
        raise InvalidValue("it is no Log, nor a list")
    items.first = whole[TAG]["first"]
    items.unstored = dict(enumerate(map(text.dump, found), items.first))
    items.end = items.first + len(found)
    return log


def inline_items(data: Any) -> list[Any] | None:
    """From any field's JSON."""
    match data:
        case {"$log": {"first": int(), "items": list()}}:
            return data[TAG]["items"]
        case _:
            return None
