"""Errors, units and files. Standard library only, so that the agent can import it anywhere."""
