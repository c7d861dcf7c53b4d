"""Gives each episode a fresh sandbox (a "box"), from the backend that the config names."""
