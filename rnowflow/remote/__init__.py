"""A team's cluster, reached through the Ray Jobs API. This side of it needs no Ray."""
