"""The entry point of `modelkiln worker`. Celery's own command would look for `worker` in the working folder first."""

from worker.celery import app

app.start(["--quiet", "worker", "--loglevel=INFO"])
