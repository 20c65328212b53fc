"""From tokens to text, up to the first stop."""
