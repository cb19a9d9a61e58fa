"""The tiled Triton kernels. Importing this, or `backend`, imports no Triton."""
