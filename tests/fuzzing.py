"""Seeded mutations of valid input, for the parsers of untrusted text and files."""

import random
from contextlib import suppress

from ultrastyle.errors import UltraStyleError

UNEXPECTED_VALUES = [
    *(None, True, -1, 0.5, 10**400, float("nan"), float("inf")),
    *("", "x" * 5000, [], [[]], {}),
]


def mutate_text(seed, text, count):
    rng, alphabet = random.Random(seed), [*sorted(set(text)), *'\0\n\r"-%(e²٣\ufeff', "9" * 400]
    for _ in range(count):
        characters = list(text)
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(characters))
            end = start + rng.randint(0, 2)
            characters[start:end] = rng.choices(alphabet, k=rng.randint(0, 2))
        yield "".join(characters)


def mutate_json(stored):
    """Yields `stored` with each value in turn, at any depth, removed or replaced."""
    for key, value in stored.items():
        yield {name: item for name, item in stored.items() if name != key}
        nested = mutate_json(value) if isinstance(value, dict) else []
        yield from (stored | {key: item} for item in [*UNEXPECTED_VALUES, *nested])


def collect_accepted(parse, inputs):
    """Returns the parsed values. Any error other than UltraStyleError fails the test."""
    values = []
    for item in inputs:
        with suppress(UltraStyleError):
            values.append(parse(item))
    return values
