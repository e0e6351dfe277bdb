"""A task that a random two-layer model learns in seconds: say the token after the prompt's."""

VOCAB = 16


def prompts():
    return [{"prompt": [0] * (n % 3) + [n], "wanted": (n + 1) % VOCAB} for n in range(4)]


def pairs():
    return [
        {"prompt": [n], "chosen": [n + 1, 1], "rejected": [n + 2] * (1 + n % 3)} for n in range(8)
    ]


def reward(response_ids, wanted):
    return response_ids.count(wanted) / len(response_ids)


def graded(response_ids):
    """Differs between nearly all responses, so that each group has something to learn."""
    return sum((place + 1) * token for place, token in enumerate(response_ids)) / 50
