"""Speculative decoding: the drafters, which guess the tokens that a step then checks."""
