"""Log dialects, metrics, the failure classifier and gates."""
