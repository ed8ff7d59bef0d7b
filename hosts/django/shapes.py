"""`model_shape`: a model's rows, expired through the ORM."""

import json
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, Literal

from django.conf import settings
from django.core import serializers
from django.core.exceptions import FieldDoesNotExist
from django.db import Error, IntegrityError, models, router, transaction
from django.utils import timezone

from ...messages import InvalidType, InvalidValue, SourceError, checks
from ...messages.instants import from_us
from ...stores.tables.rows import MOST_IDS
from ...stores.tables.shape import Removal, Row, Scan, Shape
from .project import current


def model_shape(
    model: type[models.Model],
    *,
    ttl: checks.Duration,
    created: str | None = None,
    updated: str | None = None,
    anchor: Literal["created", "updated"] | None = None,
    keep: models.Q | None = None,
    announce: str | None = None,
    name: str | None = None,
) -> Shape:
    """A `Shape` whose rows go as by `QuerySet.delete()`, so that cascades and signals run.

    A row that a `PROTECT` or `RESTRICT` holds is kept, and shows in `health()`.

    Args:
        model: Its rows all count, whatever its default manager hides.
        ttl: How old a row gets.
        created: The date field that says when a row was made. NULL never expires.
        updated: The one that says when it last changed.
        anchor: Which of the two counts. By default "updated", if that is given.
        keep: The rows that stay, as in `Q(pinned=True)`.
        announce: A queue, on which each removed row's fields are published.
        name: By default the model's label.
    """
    if not issubclass(checks.instance("model", model, type), models.Model):
        raise InvalidType(f"model must be a Django model, not {model!r}")
    source = _ModelRows(model, created, updated, keep)
    return Shape(name or source.label, source, ttl=ttl, anchor=anchor, announce=announce)


class _ModelRows:
    local = False

    def __init__(self, model: Any, created: str | None, updated: str | None, keep: Any) -> None:
        self.created, self.updated = created, updated
        self.label: str = model._meta.label
        self.identity = f"the model {self.label}"
        self._model = model
        self._alias = router.db_for_write(model)
        self._keep = None if keep is None else checks.instance("keep", keep, models.Q)
        if created is None and updated is None:
            raise InvalidValue("a model needs the field of its time, as created= or updated=")
        if isinstance(model._meta.pk, models.CompositePrimaryKey):
            raise InvalidValue(f"{self.label} has a composite primary key: use a table's shape")
        for name in filter(None, (created, updated)):
            try:
                field = model._meta.get_field(name)
            except FieldDoesNotExist as error:
                raise InvalidValue(str(error)) from None
            if not isinstance(field, models.DateField):
                raise InvalidValue(f"{self.label}.{name} is no DateTimeField and no DateField")

    def scan(self, shape: Shape, cutoff: int, after: Any, limit: int) -> Scan:
        with self._connected():
            rest = self._all() if after is None else self._all().filter(pk__gt=after)
            keys = list(rest.values_list("pk", flat=True)[:limit])
            if not keys:
                return Scan(start=after, end=None)
            expired = self._expired(rest.filter(pk__lte=keys[-1]), shape, cutoff)
            ids = [str(key) for key in expired.values_list("pk", flat=True)]
            return Scan(
                start=after,
                end=str(keys[-1]) if len(keys) == limit else None,
                examined=len(keys),
                expired=len(ids),
                ids=ids,
                rows=[*map(_announcement, expired)] if shape.announce is not None else (),
            )

    def remove(self, shape: Shape, cutoff: int, scan: Scan) -> Removal:
        removed: set[str] = set()
        refused = {id: scan.refused[id] for id in scan.ids if id in scan.refused}
        ids = [id for id in scan.ids if id not in refused]
        steps = [ids[start : start + MOST_IDS] for start in range(0, len(ids), MOST_IDS)]
        while steps:
            some = steps.pop()
            with self._connected():
                try:
                    removed.update(self._delete(some, shape, cutoff))
                except IntegrityError as error:
                    if len(some) > 1:
                        steps += (some[: len(some) // 2], some[len(some) // 2 :])
                    else:
                        refused[some[0]] = str(error.args[0])
        return Removal(
            expired=len(removed),
            protected=len(refused),
            protected_by=Counter(reason[:200] for reason in refused.values()),
            refused=refused,
            rows=[row for row in scan.rows if row.id in removed],
        )

    def gone(self, rows: Sequence[Row]) -> Sequence[Row]:
        with self._connected():
            return [row for row in rows if not self._all().filter(pk=row.id).exists()]

    def close(self) -> None:
        current.get().connections.release(self._alias)

    def _delete(self, ids: list[str], shape: Shape, cutoff: int) -> list[str]:
        with transaction.atomic(self._alias):
            # Locked before the second look. A row that is being written waits for a later pass.
            free = self._all().filter(pk__in=ids).select_for_update(skip_locked=True)
            locked = self._all().filter(pk__in=list(free.values_list("pk", flat=True)))
            keys = list(self._expired(locked, shape, cutoff).values_list("pk", flat=True))
            self._all().filter(pk__in=keys).delete()
        return [str(key) for key in keys]

    def _all(self) -> Any:
        return self._model._base_manager.using(self._alias).order_by("pk")

    def _expired(self, rows: Any, shape: Shape, cutoff: int) -> Any:
        field = getattr(self, shape.anchor) if shape.anchor else self.updated or self.created
        latest: datetime = from_us(cutoff)
        if not settings.USE_TZ:
            latest = timezone.make_naive(latest, timezone.get_default_timezone())
        old = rows.filter(**{f"{field}__lte": latest})
        return old if self._keep is None else old.exclude(self._keep)

    @contextmanager
    def _connected(self) -> Generator[None]:
        try:
            with current.get().connections.for_our_own_use():
                yield
        except Error as error:
            self.close()
            raise SourceError(f"{self.identity}: {error}") from error


def _announcement(instance: Any) -> Row:
    fields = [field.name for field in instance._meta.concrete_fields]
    (stored,) = json.loads(serializers.serialize("json", [instance], fields=fields))
    key = str(instance.pk)
    return Row(key, key, {instance._meta.pk.name: stored["pk"], **stored["fields"]})
