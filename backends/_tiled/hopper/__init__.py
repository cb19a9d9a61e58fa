"""The three kernels again, scheduled by hand for Hopper in Gluon. The arithmetic is shared."""
