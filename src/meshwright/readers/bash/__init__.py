"""Reading bash: its syntax, its expansions and its control flow. Nothing is ever run."""
