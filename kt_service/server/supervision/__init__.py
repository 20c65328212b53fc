"""Keeps the runner and the sidecar up, and talks to the runner."""
