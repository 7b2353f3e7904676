"""What each accelerator takes, as data, and the verdict that follows for a node."""
