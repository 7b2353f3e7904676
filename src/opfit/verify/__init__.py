"""Checking that the stages compute what the original does."""
