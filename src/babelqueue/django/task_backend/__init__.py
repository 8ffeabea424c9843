"""A backend for Django's tasks framework, and for its backport `django-tasks`.

It is not called `tasks`, because Celery and others import that module of every installed app.
"""

from babelqueue.django.task_backend.backend import BabelQueueBackend

__all__ = ["BabelQueueBackend"]
