"""Keras models, from 1.2 to 3."""
