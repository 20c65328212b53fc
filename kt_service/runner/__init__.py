"""The runner's process: it schedules requests, and computes all of the model but the routed experts."""
