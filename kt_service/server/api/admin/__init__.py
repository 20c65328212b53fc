"""The routes that describe or change the server."""
