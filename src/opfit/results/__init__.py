"""The typed results that the API returns and the command line renders."""
