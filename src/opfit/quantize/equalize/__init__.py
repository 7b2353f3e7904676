"""Float passes that make one scale suit all the channels of a tensor."""
