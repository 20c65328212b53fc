"""Computes one step of a model: inputs, layers, sampling; and plans the memory for it."""
