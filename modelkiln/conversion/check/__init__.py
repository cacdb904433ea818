"""Compare two runners on trials. `comparison.check` is the one check, and `trials` chooses its inputs."""
