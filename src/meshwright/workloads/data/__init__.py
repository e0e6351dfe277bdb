"""How the train and rl engines read, tokenize and store their data."""
