"""Choosing the layers to promote to a higher precision."""
