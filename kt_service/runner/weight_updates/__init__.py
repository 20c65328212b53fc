"""Changes a running model's weights."""
