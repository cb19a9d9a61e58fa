"""What a backend sees: the call, its tensors, the machine, and the registry."""
