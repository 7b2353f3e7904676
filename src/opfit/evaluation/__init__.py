"""What the user reads in an output, and how good it is."""
