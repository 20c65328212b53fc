"""Finds a model, reads its config and weights, and converts it, without torch."""
