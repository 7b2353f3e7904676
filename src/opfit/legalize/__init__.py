"""Making a graph legal for a target: the passes, and the search, that apply rewrites."""
