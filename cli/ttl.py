"""`tickwright ttl`."""

import re
from typing import Annotated, Any

import typer

from ..actors import ActorSystem, TtlExpirer
from ..messages import ExpireAll, InvalidValue, Pause, RowsExpired, RowsUnreadable, SourceError
from ..stores import PostgresTable, RowSource, Shape, SqliteTable
from .common import DEFAULT_STORE, Json, Store, duration, progress, report, say

Column = Annotated[str | None, typer.Option(help="The column with that time.")]


def ttl(
    database: Annotated[str, typer.Argument(help="A SQLite file, or a postgresql:// URL.")],
    table: Annotated[str, typer.Argument(help="In PostgreSQL, also SCHEMA.TABLE.")],
    ttl: Annotated[str, typer.Option(help="Like 12h or 30d.")],
    created: Column = None,
    updated: Column = None,
    unit: Annotated[str | None, typer.Option(help="iso, s, ms, us, ns or julian.")] = None,
    tz: Annotated[str | None, typer.Option(help="Of times that name no zone.")] = None,
    keep: Annotated[
        list[str] | None, typer.Option(help="SQL: rows for which it is true stay. May be repeated.")
    ] = None,
    announce: Annotated[str | None, typer.Option(help="A queue for the removed rows.")] = None,
    batch: Annotated[int | None, typer.Option(help="Rows in a step. By default it adapts.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and remove nothing.")] = False,
    store: Store = DEFAULT_STORE,
    json: Json = False,
) -> None:
    """Remove one table's expired rows. Age counts from --updated, if that is given."""
    columns: dict[str, Any] = {"created": created, "updated": updated} | (
        {"unit": unit} if unit else {}
    )
    if created is None and updated is None:
        raise InvalidValue("name the column of the rows' time, with --created or --updated")
    source = _source(database, table, columns)
    age, kept_by = duration("--ttl", ttl), _any_of(keep) if keep else None
    shape = Shape(table, source, ttl=age, keep=kept_by, announce=announce, tz=tz)
    causes: list[RowsUnreadable] = []
    with progress() as bar, ActorSystem(store if announce else "sqlite:///:memory:") as system:
        task, examined = bar.add_task("Examining rows", total=None), 0

        def advance(one: RowsExpired) -> None:
            nonlocal examined
            examined += one.rows_examined
            bar.update(task, description=f"{examined:,} rows examined")

        system.subscribe(advance, RowsExpired)
        system.subscribe(causes.append, RowsUnreadable)
        expirer = system.spawn(TtlExpirer([shape], batch=batch))
        expirer.ask(Pause())
        total: RowsExpired = expirer.ask(ExpireAll(dry_run=dry_run), timeout=None)
    if total.errors or total.shapes_skipped:
        why = _as_flags(total.errors.get(table, "another process is working on this table"))
        raise SourceError(
            f"{why} ({total.rows_expired:,} rows were removed before)"
            if total.rows_expired
            else why
        )
    kept = {"unreadable": total.rows_unreadable, "protected": total.rows_protected}
    notes = "".join(f"; {count:,} {word} rows kept" for word, count in kept.items() if count)
    verb = "would be removed" if dry_run else "removed"
    report(json, total, f"{total.rows_expired:,} of {total.rows_examined:,} rows {verb}{notes}.")
    for warning in causes:
        say(_as_flags(warning.cause), "yellow", errors=True)
    for reason, count in total.protected_by.get(table, {}).items():
        say(f"{count:,} kept by {reason}", "yellow", errors=True)
    if reached := total.cascades_to.get(table):
        say(f"Cascades would also remove rows of: {', '.join(reached)}", "yellow", errors=json)


def _any_of(conditions: list[str]) -> str:
    """It is false only where each of them is plainly false."""
    if len(conditions) == 1:
        return conditions[0]
    any_true = " OR ".join(f"({each}\n)" for each in conditions)
    all_false = " AND ".join(f"({each}\n) = FALSE" for each in conditions)
    return f"CASE WHEN {any_true} THEN TRUE WHEN {all_false} THEN FALSE END"


def _source(database: str, table: str, columns: dict[str, Any]) -> RowSource:
    if re.match(r"(jdbc:)?postgres(ql)?(\+\w+)?://", database):
        return PostgresTable(database, table, **columns)
    path = re.sub(r"^sqlite(\+\w+)?:///", "", database)
    if re.search(r"://|\bpassword\s*=", path):  # not to be printed
        raise InvalidValue(
            "the database must be a SQLite file, or a URL that begins with postgresql://"
        )
    return SqliteTable(path, table, **columns)


def _as_flags(message: str) -> str:
    """The library's advice names its own arguments."""
    message = re.sub(r'\bunit="(\w+)"', r"--unit \1", message)
    return re.sub(r"\bunit=$", "--unit", message)
