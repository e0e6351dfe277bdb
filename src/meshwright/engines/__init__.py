"""One file per engine: what it can execute, and its settings for a plan."""
