"""What an RL step costs beyond its calls' arithmetic, as verl, slime, AReaL and NeMo RL run it."""
