"""Run uploaded code in a process of its own, so that the one which reaches the verdict runs none of it."""
