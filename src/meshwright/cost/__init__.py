"""Time and memory of a call under many layouts at once: pure functions over arrays."""
