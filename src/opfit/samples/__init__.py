"""Real inputs, read one sample at a time."""
