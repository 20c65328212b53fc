"""The front end's process: routes, and supervision of the runner and the sidecar. It imports no torch."""
