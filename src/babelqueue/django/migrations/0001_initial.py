from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    operations = (
        migrations.CreateModel(
            name="PendingMessage",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("queue", models.TextField()),
                ("body", models.TextField()),
                ("options", models.TextField()),
                ("key_digest", models.CharField(max_length=64, null=True)),
                ("attempts", models.IntegerField(default=0)),
                ("last_error", models.TextField(blank=True, default="")),
                ("holder", models.TextField(blank=True, default="")),
                ("due_at", models.FloatField(default=0)),
            ],
            options={
                "db_table": "babelqueue_pending",
                "default_permissions": (),
                "indexes": [
                    models.Index(fields=["due_at", "id"], name="babelqueue_pending_due"),
                    models.Index(fields=["key_digest", "id"], name="babelqueue_pending_key"),
                ],
            },
        ),
    )
