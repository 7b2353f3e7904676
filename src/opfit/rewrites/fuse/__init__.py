"""Merging neighbouring nodes into one."""
