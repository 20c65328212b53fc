"""Constraints on the output, and the processes that follow them with llguidance."""
