"""Compile a recipe, submit it, read its state."""
