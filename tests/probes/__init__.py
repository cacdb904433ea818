"""Small models that are aimed at our guesses and at what the trials do not vary, each with its author's meaning."""
