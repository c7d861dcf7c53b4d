"""The training loop, and the session that starts, guards, evaluates and stops it."""
