"""A differential sweep: tiny models, each converted and then compared with TensorFlow on edge values."""
