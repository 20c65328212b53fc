"""The protocols. Each only translates to and from the requests that the runner takes."""
