"""Keyframe interpolation, and parsers for typed lists of keyframes and λ values."""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import UltraStyleError

EASINGS: dict[str, Callable[[float], float]] = {
    "smooth": lambda t: t * t * (3 - 2 * t),
    "linear": lambda t: t,
    "ease in": lambda t: t * t,
    "ease out": lambda t: t * (2 - t),
    "hold": lambda t: 0,
}
MAX_ENTRY_COUNT = 10_000
MAX_ENTRY_LENGTH = 40
# `\d` and `float` accept the digits of every script. NFKC is not used, since it turns 1² into 12.
PUNCTUATION = (
    {code: chr(code - 0xFEE0) for code in range(ord("！"), ord("～") + 1)}
    | dict(zip(map(ord, "。٫،؛٪“”„"), '..,;%"""', strict=True))
    # Chinese and Japanese commas are never decimal separators.
    | dict.fromkeys(map(ord, "，、"), ";")
)
# A comma between two digits may be a decimal separator, so the parsers decide on it.
SEPARATOR_PATTERN = re.compile(r"[;\n]|(?<!\d),|,(?!\d)")
# A frame with a thousands separator, or a λ and a percentage that could each have the decimals.
AMBIGUOUS_KEYFRAME_PATTERN = re.compile(
    r"(?<![\d.,])(\d+,\d+,\d+\s*%|^\"?\d{1,3}[.,]\d{3}(?=\"?\s*:))"
)
NUMBER = r"\d+[.,]\d+|\d+\.?|\.\d+"
LAMBDA_PATTERN = re.compile(f"({NUMBER})")
# Accepts the parentheses and quotes of other packs' schedule syntax.
KEYFRAME_PATTERN = re.compile(rf"\"?({NUMBER})\s*(%?)\"?\s*:[\s(\"]*({NUMBER})[\s)\"]*")


class Keyframe(NamedTuple):
    position: float
    value: float
    is_percent: bool = False


def interpolate_keyframes(keyframes: Sequence[Keyframe], position: float, easing: str) -> float:
    """Interpolate sorted `keyframes`. The value is constant outside their range."""
    index = bisect_right(keyframes, position, key=lambda keyframe: keyframe.position)
    if index in (0, len(keyframes)):
        return keyframes[max(index - 1, 0)].value
    start, end = keyframes[index - 1], keyframes[index]
    weight = EASINGS[easing]((position - start.position) / (end.position - start.position))
    return start.value + weight * (end.value - start.value)


def split_text(text: str) -> list[str]:
    """Normalize punctuation, and split at every separator that cannot be a decimal comma."""
    # Category Cf is invisible: the BOM, zero-width spaces and direction marks.
    text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    parts = SEPARATOR_PATTERN.split("\n".join(text.translate(PUNCTUATION).splitlines()))
    return list(filter(None, map(str.strip, parts)))


def parse_number(text: str) -> float:
    return float(text.replace(",", "."))


def create_ambiguity_error(name: str, text: str) -> UltraStyleError:
    return UltraStyleError(
        f'"{text[:MAX_ENTRY_LENGTH]}" in {name} is ambiguous. Use a point for decimals, a comma '
        "and a space between entries, and no thousands separator."
    )


def split_lambda_entries(text: str) -> list[str]:
    parts = [word for part in split_text(text) for word in re.split(r"(?<![.\s])\s+", part)]
    # Without other evidence, "0,1" could be one λ or two.
    has_decimal_commas = len(parts) > 1 and not any("." in part for part in parts)
    entries: list[str] = []
    for part in parts:
        is_valid_as_two = re.fullmatch(r"\d,\d", part) and max(map(int, part[::2])) <= 1
        if "." in part:
            entries += part.split(",")
        elif part.count(",") > 1 or (is_valid_as_two and not has_decimal_commas):
            raise create_ambiguity_error("lambda_values", part)
        else:
            entries.append(part)
    return entries


def split_keyframe_entries(text: str) -> list[str]:
    entries = []
    for part in split_text(text):
        if match := AMBIGUOUS_KEYFRAME_PATTERN.search(part):
            raise create_ambiguity_error("keyframes", match[0])
        # The last comma between two colons separates entries.
        position, colon, remainder = part.partition(":")
        value, *others = re.split(r",(?=[^,:]*:)", remainder)
        entries += [position + colon + value, *others]
    return entries


def parse_entries(
    name: str, entries: list[str], pattern: re.Pattern[str], example: str
) -> list[re.Match[str]]:
    """Match each entry of the input `name` against `pattern`, whose last group is a λ."""
    remedy = f'Use the form "{example}", with each λ from 0 to 1.'
    if not 0 < len(entries) <= MAX_ENTRY_COUNT:
        raise UltraStyleError(
            f"{name} has {len(entries)} entries; expected 1 to {MAX_ENTRY_COUNT}. {remedy}"
        )
    matches = []
    for number, entry in enumerate(entries, start=1):
        match = len(entry) <= MAX_ENTRY_LENGTH and pattern.fullmatch(entry)
        if not match or parse_number(match.groups()[-1]) > 1:
            raise UltraStyleError(
                f'Entry {number} of {name}, "{entry[:MAX_ENTRY_LENGTH]}", is invalid. {remedy}'
            )
        matches.append(match)
    return matches


def parse_lambda_values(text: str) -> list[float]:
    matches = parse_entries(
        "lambda_values", split_lambda_entries(text), LAMBDA_PATTERN, "0, 0.5, 1"
    )
    return [parse_number(match[1]) for match in matches]


def parse_keyframes(text: str) -> list[Keyframe]:
    entries = split_keyframe_entries(text)
    matches = parse_entries("keyframes", entries, KEYFRAME_PATTERN, "0: 1, 12: 0.5, 100%: 0")
    keyframes = [
        Keyframe(parse_number(match[1]), parse_number(match[3]), bool(match[2]))
        for match in matches
    ]
    counts = Counter((keyframe.position, keyframe.is_percent) for keyframe in keyframes)
    [((position, is_percent), count)] = counts.most_common(1)
    if count > 1:
        raise UltraStyleError(
            f"keyframes has {count} entries for frame {position:g}{'%' * is_percent}. Keep one."
        )
    return keyframes
