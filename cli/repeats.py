"""An option that is given twice is an error. Left to itself, the parser would drop the first."""

from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from ..messages import InvalidValue


def refuse_repeated_options(app: typer.Typer) -> None:
    """In all its subcommands."""
    app.info.cls = _Group
    for command in app.registered_commands:
        command.cls = _Command
    for group in app.registered_groups:
        if group.typer_instance:
            refuse_repeated_options(group.typer_instance)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _check(self, ctx, args)
        return super().parse_args(ctx, args)


class _Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _check(self, ctx, args)
        return super().parse_args(ctx, args)


def _check(command: Any, context: Any, args: list[str]) -> None:
    _, _, in_order = command.make_parser(context).parse_args(list(args))
    before: dict[str, Any] = context.find_root().params if context.parent else {}
    for option, count in Counter[Any](in_order).items():
        count += before.get(option.name) is not None  # it came before the subcommand too
        if count > 1 and not (option.multiple or option.is_flag):
            raise InvalidValue(f"{option.opts[0]} is given {count} times, and takes one value")
