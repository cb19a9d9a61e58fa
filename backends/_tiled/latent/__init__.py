"""Hopper's kernel for many heads on one latent cache, dense or picked."""
