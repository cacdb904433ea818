"""Hugging Face folders, read by transformers, sentence-transformers or timm."""
