"""Plan, launch and measure distributed LLM training and RL jobs."""

__version__ = "0.1.0"
