"""Operators from other operators, a module for each family."""
