"""`manage.py tickwright`: the command, on the project's store.

Django looks for it in the app's folder. By its job it belongs to `cli`, which it imports.
"""

import argparse
import os
from typing import Annotated, Any

import django
import typer
from django.core.management.base import BaseCommand, CommandError
from django.db import connections

from .....cli import app as cli
from .....cli import outbox, run
from .....cli.common import duration
from .....messages import TickwrightError
from ...connections import Connections
from ...node import spawn_actors
from ...project import Project, current
from ...project import outbox as project_outbox
from ...settings import read_settings


class Command(BaseCommand):
    help = "Runs a node, or looks into and steers the project's background work."
    requires_system_checks: Any = []  # noqa: RUF012

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("args", nargs=argparse.REMAINDER)

    def run_from_argv(self, argv: list[str]) -> None:
        """All is the subcommand's, but for the two options that Django has already acted on."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--settings")
        parser.add_argument("--pythonpath")
        super().run_from_argv([*argv[:2], "--", *parser.parse_known_args(argv[2:])[1]])

    def handle(self, *args: str, **options: Any) -> None:
        words, before = args[args[:1] == ("--",) :], os.environ.get("TICKWRIGHT_STORE")
        os.environ["TICKWRIGHT_STORE"] = read_settings().store_url()
        try:
            app = cli.make_app(self._run, outbox.make_app(lambda: current.get().outbox))
            app(list(words), prog_name="manage.py tickwright", obj=project_outbox)
        except (TickwrightError, OSError) as error:
            raise CommandError(error) from error
        except SystemExit as end:
            if end.code:
                raise
            _commit()
        finally:
            del os.environ["TICKWRIGHT_STORE"]
            os.environ.update({"TICKWRIGHT_STORE": before} if before else {})

    def _run(
        self,
        node: run.Node = None,
        queues: run.Queues = None,
        concurrency: run.Concurrency = None,
        health: run.Probes = None,
        metrics: run.Metrics = None,
        stop_timeout: Annotated[str | None, typer.Option(help="By default STOP_TIMEOUT.")] = None,
    ) -> None:
        """Run a node of this project until SIGTERM or SIGINT."""
        self.check()
        settings = read_settings()
        names = run.queue_names(queues)
        chosen = names and [queue for name in names for queue in _stored_queues(name)]
        project = Project(
            settings, Connections(), node=node, queues=chosen, concurrency=concurrency
        )
        current.replace(project)

        def setup(_: object) -> Any:
            try:
                return spawn_actors(project)
            finally:
                connections.close_all()

        timeout = (
            duration("--stop-timeout", stop_timeout) if stop_timeout else settings.stop_timeout
        )
        run.serve(project.system, setup, timeout, health=health, metrics=metrics)


def _stored_queues(name: str) -> list[str]:
    """The name may be Django's for a queue, or ours."""
    if django.VERSION < (6,):
        return [name]
    from ...backend import stored_queues_of

    return stored_queues_of(name) or [name]


def _commit() -> None:
    """What a subcommand has changed in the outbox, where nothing else would."""
    connection = connections[read_settings().database]
    if connection.connection is not None and not (
        connection.autocommit or connection.in_atomic_block
    ):
        connection.commit()
