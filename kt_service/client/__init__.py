"""The ways to use a model from Python, without the server."""
