"""The HTTP API. It stores uploads and queues jobs, and never imports a machine-learning library."""
