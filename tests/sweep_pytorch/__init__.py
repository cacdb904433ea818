"""Tiny PyTorch models, one for each setting of an operator, converted and then compared with eager PyTorch."""
