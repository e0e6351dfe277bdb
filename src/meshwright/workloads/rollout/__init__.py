"""What generates for a call: our own decoding loop, or vLLM in a process beside each rank."""
