from django.db import models


class PendingMessage(models.Model):
    """A message that was published in a transaction, and that the broker has not confirmed yet."""

    id = models.BigAutoField(primary_key=True)
    queue = models.TextField()
    body = models.TextField()
    options = models.TextField()
    key_digest = models.CharField(max_length=64, null=True)
    """A hash of the queue and the key, to find the rows that must stay in order."""
    attempts = models.IntegerField(default=0)
    last_error = models.TextField(default="", blank=True)
    holder = models.TextField(default="", blank=True)
    due_at = models.FloatField(default=0)

    class Meta:
        db_table = "babelqueue_pending"
        indexes = (
            models.Index(fields=["due_at", "id"], name="babelqueue_pending_due"),
            models.Index(fields=["key_digest", "id"], name="babelqueue_pending_key"),
        )
        default_permissions = ()
