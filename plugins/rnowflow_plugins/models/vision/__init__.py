"""Represents images as `Patch` tokens, for models that replace placeholder embeddings with image features."""
