"""`Call`."""

# pyright: reportPrivateUsage=false

from typing import Any, Generic, TypeVar

from ....messages import InvalidType
from .options import Order
from .results import ResultType

R_co = TypeVar("R_co", covariant=True)


class Call(Generic[R_co]):
    """A task's function with its arguments, as `bind` gives it. Enqueue it to have it run."""

    __slots__ = ("_order", "_result")

    def __init__(self, order: Order, result: ResultType | None = None) -> None:
        self._order = order
        self._result = result

    def __repr__(self) -> str:
        return f"<Call of {self._order.function}>"


def order_of(call: object) -> Order:
    if not isinstance(call, Call):
        is_task = hasattr(type(call), "bind") and hasattr(call, "__name__")
        hint = f": write {getattr(call, '__name__', '')}.bind(...)" if is_task else ""
        raise InvalidType(f"call must be what a task's bind gives, not {call!r:.80}{hint}")
    return call._order


def result_type_in(call: Call[Any]) -> ResultType | None:
    return call._result


def result_of(call: Call[Any], data: Any) -> Any:
    return call._result.decode(data) if call._result else data
