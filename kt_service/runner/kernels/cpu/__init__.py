"""The runner's operations on the engine's kernels. Each file mirrors the one of its name in the folder above."""
