from typing import Any, ClassVar

from django.db import migrations, models

from ....stores.outbox.table import NAME, POSTGRES_STORAGE


def tune_vacuum(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        editor.execute(f"ALTER TABLE {NAME} SET ({POSTGRES_STORAGE})")


class Migration(migrations.Migration):
    initial = True
    operations: ClassVar[Any] = [
        migrations.CreateModel(
            name="OutboxCall",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("made_at", models.BigIntegerField()),
                ("turn", models.BigIntegerField()),
                ("relay", models.TextField()),
                ("size", models.IntegerField()),
                ("problem", models.TextField()),
                ("call", models.TextField()),
            ],
            options={
                "db_table": NAME,
                "default_permissions": (),
                "unique_together": {("turn", "id")},
            },
        ),
        migrations.RunPython(
            tune_vacuum, migrations.RunPython.noop, hints={"model_name": "outboxcall"}
        ),
    ]
