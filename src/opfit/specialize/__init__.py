"""Static graphs from open ones: the steps of a decoder, and tiles."""
