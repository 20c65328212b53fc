"""The parts that models are made of. Their arithmetic is all in the kernels."""
