"""Layers with weights, and how those are rounded."""
