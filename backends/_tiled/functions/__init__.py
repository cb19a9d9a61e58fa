"""From the program of a `mask_mod` or `score_mod` to Triton functions."""
