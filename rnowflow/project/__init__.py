"""Loads and validates a project folder: its config, rows, secrets, rewards and tools."""
