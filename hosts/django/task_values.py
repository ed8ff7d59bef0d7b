"""Values that Django's `normalize_json` takes and JSON doesn't: any plain key, NaN and infinity."""

import math
from typing import Any, cast


def needs_packing(value: object) -> bool:
    if isinstance(value, dict):
        pairs = cast("dict[object, object]", value).items()
        return any(not isinstance(key, str) or needs_packing(each) for key, each in pairs)
    if isinstance(value, list):
        return any(map(needs_packing, cast("list[object]", value)))
    return isinstance(value, float) and not math.isfinite(value)


def pack(value: object) -> Any:
    """As JSON, in which every object stands for something else."""
    if isinstance(value, dict):
        pairs = cast("dict[object, object]", value).items()
        return {"pairs": [[pack(key), pack(each)] for key, each in pairs]}
    if isinstance(value, list):
        return [*map(pack, cast("list[object]", value))]
    return {"float": str(value)} if needs_packing(value) else value


def unpack(packed: Any) -> Any:
    match packed:
        case {"pairs": pairs}:
            return {unpack(key): unpack(each) for key, each in pairs}
        case {"float": text}:
            return float(text)
        case [*items]:
            return [*map(unpack, items)]
        case _:
            return packed
