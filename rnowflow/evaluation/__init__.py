"""Evaluation: scoring a model on rows, storing the result, and comparing two results."""
