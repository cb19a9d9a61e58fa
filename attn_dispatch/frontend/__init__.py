"""From `attention()`'s arguments to a `Call` and 4-D tensors, and back."""
