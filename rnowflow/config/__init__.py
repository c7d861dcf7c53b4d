"""Turns `conf/`, a project's config.yml and the command line into validated settings."""
