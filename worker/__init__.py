"""The Celery worker. `celery -A worker worker` finds its application in `worker.celery`."""
