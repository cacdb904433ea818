"""Export a source, apply the passes, have the result checked, and leave out whatever step spoils it."""
