"""The fields of objects that only another version of the host's code has."""

from typing import Any


class UnknownFields:
    """Those of one spot. It holds on to each object, so that no other can get its `id`."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[object, dict[str, Any]]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_id)

    def keep(self, value: object, fields: dict[str, Any]) -> None:
        if fields:
            self._by_id[id(value)] = (value, fields)

    def of(self, value: object) -> dict[str, Any]:
        kept = self._by_id.get(id(value))
        return kept[1] if kept else {}
