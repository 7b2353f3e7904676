"""Splitting a graph into stages: the fewest, then with the fewest bytes across the borders."""
