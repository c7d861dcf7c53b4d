"""The doctor, which reads a run to explain why it isn't learning. Its rules are plugins."""
