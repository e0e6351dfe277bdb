"""Planning an RL job for an engine with one group of trainers, and inference servers."""
