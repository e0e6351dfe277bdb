"""Prompts and a reward that need no tokenizer and no network."""

import os


def prompts():
    length = int(os.environ["PROMPT_LEN"])
    return [[(row * 31 + place) % 256 for place in range(length)] for row in range(64)]


def reward(response_ids):
    return sum(token % 7 for token in response_ids) / len(response_ids)
