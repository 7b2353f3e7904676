"""Model files: where they come from, and how they are read and written."""
