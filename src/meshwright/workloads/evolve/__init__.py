"""The evolve engine's programs: the search (`__main__`) and the evaluator's server (`server`)."""
