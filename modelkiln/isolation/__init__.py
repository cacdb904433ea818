"""Run a step in a process of its own, which can crash or be killed without harming its parent."""
