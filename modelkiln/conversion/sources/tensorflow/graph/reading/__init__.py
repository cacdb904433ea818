"""Read a graph and its weights from their files, with repairs that change no arithmetic."""
