"""Clients for Model Context Protocol servers."""
