"""The public functions, a module for each. `opfit` exports them."""
