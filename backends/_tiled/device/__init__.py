"""The portable forward and backward kernels, and the arithmetic that Hopper's share."""
