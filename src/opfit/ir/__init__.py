"""The graph: its types, and how nodes are built, folded and serialized."""
