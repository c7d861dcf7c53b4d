"""What the commands do, as functions that return results, print nothing and never exit."""
