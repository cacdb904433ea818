"""Mutation fuzzing of the parsers that we wrote. Each may answer, or raise a coded error, and nothing else."""
