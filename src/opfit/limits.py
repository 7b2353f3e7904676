"""How much opfit takes on. docs/limits.md explains each figure."""

MAX_NODES = 1_000_000
MAX_NESTING = 24
MAX_RANK = 32
# What folding may add to one constant, and what all folded constants may come to.
MAX_FOLDED_BYTES = 64 * 2**20
MAX_TOTAL_FOLDED_BYTES = 512 * 2**20
# Both grow by this much with the weights that a file really holds.
FOLDED_PER_STORED_BYTE = 32
# Copies of one computation: time steps, attention heads, samples of a batch, groups.
MAX_UNROLL = 512
# The largest tensor, input or intermediate, that verification will compute.
MAX_TENSOR_BYTES = 4 * 2**30
# How long a model with a Loop may run on one probe, beyond what a thousand passes would take.
MAX_LOOP_SECONDS = 10
