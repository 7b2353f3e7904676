"""Quantizing the accelerator stages by a target's scheme, and keeping them accurate."""
