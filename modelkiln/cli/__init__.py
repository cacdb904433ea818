"""The `modelkiln` command."""
