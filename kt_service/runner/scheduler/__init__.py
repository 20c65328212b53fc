"""Decides which tokens each step computes, and which cache pages and adapter slots they use. It holds no tensors."""
