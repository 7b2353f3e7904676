"""From samples to the range and the encoding of every tensor."""
