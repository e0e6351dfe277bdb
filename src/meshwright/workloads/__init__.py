"""The built-in engines' programs. Only this package imports torch, and nothing imports it."""
