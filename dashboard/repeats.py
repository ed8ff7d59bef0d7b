"""A form that is sent twice acts once, and gets the same answer."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future

from .visit import Answer

_MOST_KEPT = 256


class Repeats:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._answers = OrderedDict[Hashable, Future[Answer]]()

    def once(self, form: Hashable, act: Callable[[], Answer]) -> Answer:
        """A form that has failed may be sent again."""
        with self._lock:
            answer = self._answers.setdefault(form, ours := Future[Answer]())
            if len(self._answers) > _MOST_KEPT:
                self._answers.popitem(last=False)
        if answer is ours:
            try:
                ours.set_result(act())
            except BaseException as error:
                with self._lock:
                    self._answers.pop(form, None)
                ours.set_exception(error)
        return answer.result()
