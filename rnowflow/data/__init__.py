"""Converts tables and data sets into a project's rows."""
