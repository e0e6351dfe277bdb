"""Finding the ranks that a hung job waits for, from flight-recorder dumps, stacks or logs."""
