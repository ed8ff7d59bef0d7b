from typing import Any, ClassVar

from django.db import migrations


class Migration(migrations.Migration):
    dependencies: ClassVar[Any] = [("tickwright", "0001_initial")]
    operations: ClassVar[Any] = [
        migrations.AlterModelOptions(
            name="outboxcall",
            options={
                "default_permissions": (),
                "permissions": [
                    ("view_dashboard", "Can see all background work, with its payloads"),
                    ("change_dashboard", "Can pause, retry and discard background work"),
                ],
            },
        )
    ]
