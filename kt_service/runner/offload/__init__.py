"""The runner's side of the routed experts."""
