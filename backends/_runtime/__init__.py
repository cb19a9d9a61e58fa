"""Loading and launching our own kernels, Triton's and NVRTC's alike, at little cost to the host."""
