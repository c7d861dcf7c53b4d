"""Runs on a team's cluster, which is reached through the Ray Jobs API. The client side never imports Ray."""
