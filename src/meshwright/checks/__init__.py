"""Preflight: everything that can be found wrong before a device is taken."""
