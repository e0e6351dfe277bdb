"""Running on a machine that is reached over ssh.

That machine, the far side, compiles, submits and owns each run, with a meshwright that we put
there. The user's run directory is a mirror of it, and whatever only reads a run reads that.
"""
