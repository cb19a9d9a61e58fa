"""Planning and launching the tiled kernels, and the small kernels that prepare their inputs."""
