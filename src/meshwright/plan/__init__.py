"""The placement search."""
