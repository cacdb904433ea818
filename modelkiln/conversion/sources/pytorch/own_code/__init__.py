"""A PyTorch model that uploaded code defines: a class with its weights, or a whole pickled module."""
