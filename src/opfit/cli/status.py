"""Exit statuses."""

from enum import IntEnum


class Status(IntEnum):
    DONE = 0
    NO = 1
    BAD_INPUT = 2
    BUG = 70  # EX_SOFTWARE, so that a script never takes a fault in opfit for an answer.
    INTERRUPTED = 130
    PIPE_CLOSED = 141
