"""Rewrites that need to see the whole graph."""
