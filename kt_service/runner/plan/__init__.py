"""Foresees a start from the config and the headers: its memory, its rates, and what would raise them."""
