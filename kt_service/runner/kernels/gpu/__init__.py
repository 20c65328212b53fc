"""Triton versions of the torch operations. A file here has the name of the file whose operations it repeats."""
