"""Changes a running model's weights. See docs/updates.md."""
