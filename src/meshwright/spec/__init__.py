"""Frozen domain types and their catalogues."""
