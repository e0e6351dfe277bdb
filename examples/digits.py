"""A task for grpo.yaml: whatever the question, the more digits in the answer, the better."""

TOPICS = ("a lucky number", "a year", "a large number", "a price", "a distance", "a prime")


def prompts():
    return [f"{verb} {topic}." for verb in ("Name", "Give me", "Think of") for topic in TOPICS]


def reward(response):
    return sum(character.isdigit() for character in response) / max(len(response), 1)
