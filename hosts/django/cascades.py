"""Where the deletion of a model's rows leads."""

from collections.abc import Sequence
from typing import Any

from django.db import models

from ...stores.tables.references import held_in_turn, reached
from ...stores.tables.rows import MOST_IDS

_CASCADES = (models.CASCADE, getattr(models, "DB_CASCADE", models.CASCADE))  # since Django 6.1


def every_row(model: Any, alias: str) -> Any:
    """Whatever its managers hide."""
    return models.QuerySet[Any](model, using=alias)


class Cascades:
    def __init__(self, model: Any, alias: str) -> None:
        self._model = model
        self._alias = alias

    def other_models(self) -> list[str]:
        """The labels of those whose rows a deletion can take."""
        children = {child for _, child in self._steps()}
        return sorted(child._meta.label for child in children - {self._model._meta.concrete_model})

    def holding(self, ids: Sequence[str], going: Any) -> dict[str, str]:
        """Those of `ids` whose cascade would take a row of the same table that is not `going`.

        Each comes with the field by which it would.
        """
        steps = self._steps()
        backwards = [(child, parent) for parent, child in steps]
        own = {child for _, child in steps if self._shares_table(child)}
        on_the_way = own.union(*(reached(model, backwards) for model in own))
        links: list[tuple[str, str, str]] = []  # a row, its parent, and the field
        staying: dict[str, str] = {}
        seen = {(self._model._meta.concrete_model, id) for id in ids}
        unvisited: list[tuple[Any, Sequence[Any]]] = [(self._model, ids)]
        while unvisited:
            parent, keys = unvisited.pop()
            if len(keys) > MOST_IDS:
                unvisited.append((parent, keys[MOST_IDS:]))
            for field in (each for each in _referring(parent) if each.model in on_the_way):
                child, name = field.model, f"the foreign key {field.model._meta.label}.{field.name}"
                rows = every_row(child, self._alias).filter(
                    **{f"{field.name}__pk__in": keys[:MOST_IDS]}
                )
                if child in own:
                    outside = rows.exclude(pk__in=going.values("pk")).values_list("pk", flat=True)
                    staying |= {self._name(child, key): name for key in outside}
                found: list[Any] = []
                for key, parents_key in rows.values_list("pk", f"{field.name}__pk"):
                    row = self._name(child, key)
                    links.append((row, self._name(parent, parents_key), name))
                    is_new = (child, row) not in seen
                    found += [key] * (is_new and row not in staying)
                    seen.add((child, row))
                unvisited += [(child, found)] * bool(found)
        held = held_in_turn(staying, links)
        return {id: held[id] for id in ids if id in held}

    def _steps(self) -> set[tuple[Any, Any]]:
        """From each model that a deletion reaches, to each that it cascades to."""
        steps: set[tuple[Any, Any]] = set()
        unvisited = [self._model._meta.concrete_model]
        while unvisited:
            parent = unvisited.pop()
            new = {(parent, field.model) for field in _referring(parent)} - steps
            steps |= new
            unvisited += (child for _, child in new)
        return steps

    def _shares_table(self, model: Any) -> bool:
        concrete = self._model._meta.concrete_model
        return issubclass(model, concrete) or issubclass(concrete, model)

    def _name(self, model: Any, key: Any) -> str:
        return str(key) if self._shares_table(model) else f"{model._meta.label}\0{key}"


def _referring(model: Any) -> list[Any]:
    """The fields of any model that refer to this one, and cascade."""
    relations = model._meta.concrete_model._meta.get_fields(include_hidden=True)
    return [each.field for each in relations if getattr(each, "on_delete", None) in _CASCADES]
