"""Sweeps and the largest fit."""
