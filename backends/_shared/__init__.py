"""Repairs, attention in plain PyTorch, and what wraps other people's kernels."""
