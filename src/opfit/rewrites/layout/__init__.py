"""Running an operator on other shapes, so that data need not move."""
