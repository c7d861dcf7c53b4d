"""Turns batches of episodes into weight updates. It knows no algorithm by name."""
