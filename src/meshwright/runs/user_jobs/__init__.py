"""Reading the job that a user has: a script, a command, a config, a log, a run or a recipe."""
