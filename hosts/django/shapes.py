"""`model_shape`: a model's rows, expired through the ORM."""

import json
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from datetime import UTC, date, datetime
from typing import Any, Literal

from django.conf import settings
from django.core.exceptions import FieldDoesNotExist
from django.core.serializers.json import DjangoJSONEncoder
from django.db import Error, IntegrityError, models, router, transaction
from django.utils import timezone
from django.utils.encoding import is_protected_type

from ...messages import InvalidType, InvalidValue, SourceError, checks
from ...messages.instants import from_us
from ...stores.contract.timers import LAST_US
from ...stores.tables.rows import MOST_IDS
from ...stores.tables.shape import Forecast, Removal, Row, Scan, Shape
from ...stores.tables.stamps import FIRST_US
from .cascades import Cascades, every_row
from .project import current

_SOFTLY = "the delete() of its QuerySet, which leaves them in the table"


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
    """A `Shape` whose rows go as by `model.objects.filter(...).delete()`.

    So cascades and signals run. A row that a `PROTECT` or `RESTRICT` holds is kept, and shows in
    `health()`. So is a row whose cascade would take one of the same model that is not expired.

    Args:
        model: The rows of its `objects` count, or else those of its default manager.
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
        self._cascades = Cascades(model, self._alias)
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
            is_return = _is_return(after)
            first, last = after if is_return else (after, None)
            rest = self._all() if first is None else self._all().filter(pk__gt=first)
            rest = rest if last is None else rest.filter(pk__lte=last)
            if not (keys := list(rest.values_list("pk", flat=True)[:limit])):
                return Scan(start=after, end=None)
            batch = rest.filter(pk__lte=keys[-1])
            expired, field = self._expired(batch, shape, cutoff), self._field(shape)
            ids, not_kept = _ids(expired), self._not_kept(batch)
            dated = not_kept.filter(**{f"{field}__isnull": False})
            odd = list(dated.exclude(self._is_plausible(shape)).values_list(field, flat=True))
            undecided = 0
            if self._keep is not None:
                old = batch.filter(self._is_old(shape, cutoff))
                undecided = len({*_ids(old)} - {*_ids(old.filter(self._keep)), *ids})
            return Scan(
                start=after,
                end=str(keys[-1]) if len(keys) == limit and not is_return else None,
                examined=len(keys),
                expired=len(ids),
                unreadable=len(odd),
                undecided=undecided,
                cause=f"{field} holds {odd[0]}, which is no time from 1975 to 2200" if odd else "",
                ids=ids,
                rows=[*map(_announcement, expired)] if shape.announce is not None else (),
            )

    def forecast(self, shape: Shape, cutoff: int, scan: Scan) -> Forecast:
        with self._connected():
            held = self._cascades.holding(scan.ids, self._expired(self._all(), shape, cutoff))
            return Forecast(Counter(held.values()), self._cascades.other_models())

    def remove(self, shape: Shape, cutoff: int, scan: Scan) -> Removal:
        removed: set[str] = set()
        held: dict[str, str] = {}  # by rows of the same model, which may go later
        refused = {id: scan.refused[id] for id in scan.ids if id in scan.refused}
        ids = [id for id in scan.ids if id not in refused]
        steps = [ids[start : start + MOST_IDS] for start in range(0, len(ids), MOST_IDS)]
        while steps:
            some = steps.pop()
            with self._connected():
                try:
                    gone, hidden, waiting = self._delete(some, shape, cutoff)
                except IntegrityError as error:
                    if len(some) > 1:
                        steps += (some[: len(some) // 2], some[len(some) // 2 :])
                    else:
                        refused[some[0]] = str(error.args[0])
                    continue
            removed.update(gone)
            refused |= dict.fromkeys(hidden, _SOFTLY)
            held |= waiting
        again = scan.start if _is_return(scan.start) else [scan.start, scan.end]
        return Removal(
            expired=len(removed),
            protected=len(refused) + len(held),
            protected_by=Counter(reason[:200] for reason in (refused | held).values()),
            refused=refused,
            again=again if held else None,
            rows=list({row.id: row for row in scan.rows if row.id in removed}.values()),
        )

    def gone(self, rows: Sequence[Row]) -> Sequence[Row]:
        with self._connected():
            stored = every_row(self._model, self._alias)
            return [row for row in rows if not stored.filter(pk=row.id).exists()]

    def close(self) -> None:
        current.get().connections.release(self._alias)

    def _delete(
        self, ids: list[str], shape: Shape, cutoff: int
    ) -> tuple[set[str], list[str], dict[str, str]]:
        """Returns those that went, those that `delete` left expired, and those that are held."""
        stored = every_row(self._model, self._alias)
        with transaction.atomic(self._alias):
            # Locked before the second look. A row that is being written waits for a later pass.
            locked = _ids(stored.filter(pk__in=ids).select_for_update(skip_locked=True))
            expired = self._expired(self._all().filter(pk__in=locked), shape, cutoff)
            held = self._cascades.holding(keys := _ids(expired), expired)
            keys = [key for key in keys if key not in held]
            self._manager.using(self._alias).filter(pk__in=keys).delete()
            left = _ids(stored.filter(pk__in=keys))
            return {*keys} - {*left}, _ids(expired.filter(pk__in=left)), held

    @property
    def _manager(self) -> Any:
        objects = getattr(self._model, "objects", None)
        return self._model._default_manager if objects is None else objects

    def _all(self) -> Any:
        return self._manager.using(self._alias).order_by("pk")

    def _field(self, shape: Shape) -> Any:
        return getattr(self, shape.anchor) if shape.anchor else self.updated or self.created

    def _expired(self, rows: Any, shape: Shape, cutoff: int) -> Any:
        return self._not_kept(rows.filter(self._is_old(shape, cutoff)))

    def _not_kept(self, rows: Any) -> Any:
        return rows if self._keep is None else rows.exclude(self._keep)

    def _is_old(self, shape: Shape, cutoff: int) -> models.Q:
        latest = self._as_stored(shape, cutoff)
        lookup = "lte" if isinstance(latest, datetime) else "lt"  # a date counts from its end
        return self._is_plausible(shape) & models.Q((f"{self._field(shape)}__{lookup}", latest))

    def _is_plausible(self, shape: Shape) -> models.Q:
        bounds = [self._as_stored(shape, unix_us) for unix_us in (FIRST_US, LAST_US)]
        return models.Q((f"{self._field(shape)}__range", bounds))

    def _as_stored(self, shape: Shape, unix_us: int) -> date:
        """Where the field names no zone, in the one that keeps a row longer."""
        has_time = isinstance(self._model._meta.get_field(self._field(shape)), models.DateTimeField)
        if has_time and settings.USE_TZ:
            return from_us(unix_us)
        zones = (UTC, timezone.get_default_timezone())
        shown = min(timezone.make_naive(from_us(unix_us), zone) for zone in zones)
        return shown if has_time else shown.date()

    @contextmanager
    def _connected(self) -> Generator[None]:
        try:
            with current.get().connections.for_our_own_use():
                yield
        except Error as error:
            self.close()
            raise SourceError(f"{self.identity}: {error}") from error


def _is_return(cursor: object) -> bool:
    """Such a cursor has both ends of a batch that is visited again."""
    return isinstance(cursor, list)


def _ids(rows: Any) -> list[str]:
    return list(dict.fromkeys(map(str, rows.values_list("pk", flat=True))))


def _announcement(instance: Any) -> Row:
    """As Django's serializer writes the fields, which leaves out those that are inherited."""
    content: dict[str, Any] = {}
    for field in instance._meta.concrete_fields:
        value = field.value_from_object(instance)
        content[field.name] = value if is_protected_type(value) else field.value_to_string(instance)
    key = str(instance.pk)
    return Row(key, key, json.loads(json.dumps(content, cls=DjangoJSONEncoder)))
