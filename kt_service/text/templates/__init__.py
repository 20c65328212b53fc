"""The Jinja source of chat templates: where it comes from, and what is mended in it."""
