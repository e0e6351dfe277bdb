"""Staging of models, repositories and code snapshots."""
