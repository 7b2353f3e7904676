"""The graph: its types, and how it is read, built, written and run."""
