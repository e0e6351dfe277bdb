"""The colour codes that programs write into their logs."""

import re

# The escape byte is often lost or spelled out when a log is copied.
COLOUR = re.compile(
    r"(?:\x1b|\^\[|\\033|\\x1b|\\u001b|#033)\[[0-9;?]*[A-Za-z]|\[\d{1,2}(?:;\d{1,3})*m(?![a-z]*\])"
)
