"""Importers: what it takes to read a user's own job for each engine, besides its table.

An engine's table knows the settings of one release. Its importer finds the files that a job names,
the model, and the settings of older releases and of forks.
"""
