"""One file per backend: render a submission, send it, ask about it."""
