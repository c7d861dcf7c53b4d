"""Turns dataset rows into scored episodes."""
