"""Reward functions for whole runs."""


def low_words(sample):
    """The share of words below w10. A random model gets about 0.3."""
    words = sample.completion.split()
    return sum(len(word) == 2 for word in words) / max(len(words), 1)
