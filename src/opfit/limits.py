"""How much opfit takes on. docs/limits.md explains each figure."""

MAX_NODES = 1_000_000
MAX_NESTING = 24
MAX_RANK = 32
# A constant may always be as large as the constants that it is computed from.
MAX_FOLDED_BYTES = 64 * 2**20
MAX_TOTAL_FOLDED_BYTES = 512 * 2**20
# Copies of one computation: time steps, attention heads, samples of a batch, groups.
MAX_UNROLL = 512
# The largest tensor, input or intermediate, that verification will compute.
MAX_TENSOR_BYTES = 4 * 2**30
