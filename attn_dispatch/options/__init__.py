"""What users pass to `attention()` beside plain tensors."""
