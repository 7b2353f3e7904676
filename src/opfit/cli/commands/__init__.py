"""A module for each command, imported only when it is run. Each has `execute(options, console)`."""
