"""Places for tests to run `mw`: this machine, a real Slurm, a real Ray, and stand-ins for PBS."""
