"""The compiled branch and bound. docs/solver.md explains the method."""
