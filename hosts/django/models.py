"""The outbox's table, so that `migrate` makes it and a test's `flush` empties it."""

# pyright: reportUnknownVariableType=false

from typing import ClassVar

from django.db import models

from ...stores.outbox.table import NAME


class OutboxCall(models.Model):
    id = models.BigAutoField(primary_key=True)
    made_at = models.BigIntegerField()
    turn = models.BigIntegerField()
    relay = models.TextField()
    size = models.IntegerField()
    problem = models.TextField()
    call = models.TextField()

    class Meta:
        db_table = NAME
        default_permissions = ()
        permissions: ClassVar = [
            ("view_dashboard", "Can see all background work, with its payloads"),
            ("change_dashboard", "Can pause, retry and discard background work"),
        ]
        unique_together: ClassVar = [("turn", "id")]
