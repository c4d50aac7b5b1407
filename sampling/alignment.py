"""Locates an image in a reference image, of which it may be a tile or a resized crop.

The images are previews of latents: [1, 3, H, W] on the CPU, from −1 to 1, at latent size. Unlike
the latent's channels, a preview hardly changes when the image is resized and encoded again.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, interpolate, pad

from ..ops.window import Window, sample_windows

# The sides, in samples, at which an image is searched for, compared and finally aligned.
SEARCH_SIDE, COMPARISON_SIDE, ALIGNMENT_SIDE = 12, 40, 128
# The smallest window, in pixels of the reference. Smaller ones match unrelated images.
MIN_WINDOW_SIDE = 10
SCALE_RATIO = 1.08
CANDIDATE_COUNT = 4
# In samples.
MAX_REFINEMENT_STEP, MIN_REFINEMENT_STEP = 0.5, 0.02
MAX_REFINEMENT_COUNT = 40
# Unrelated images are often alike at low frequencies, so those are attenuated to this gain.
LOW_FREQUENCY_GAIN = 0.05
# About the energy of a flat area, so that two flat areas of one color are similar.
FLAT_ENERGY = 2e-5
# A true match has a similarity of about 0.9. The best window of an unrelated image has about 0.55,
# and up to 0.8 if it is small.
MIN_SIMILARITY, SIDE_PENALTY = 0.62, 2.4
AMBIGUITY_MARGIN = 0.02
# The fraction of a frame by which its copies differ after cropping to a valid size.
FRAME_TOLERANCE = 0.04
# The error in a large window's position and size, as a fraction of the frame.
LOCATION_ERROR = 0.01


class Match(NamedTuple):
    similarity: float
    window: Window


def resize_preview(image: Tensor, size: tuple[int, int]) -> Tensor:
    return interpolate(image, size, mode="bilinear", antialias=True)


def scale_to_side(image: Tensor, side: float) -> tuple[int, int]:
    """Return the size with the aspect ratio of `image` and the area `side`²."""
    height, width = image.shape[-2:]
    scale = side / math.sqrt(height * width)
    return max(round(height * scale), 1), max(round(width * scale), 1)


def smooth_image(image: Tensor) -> Tensor:
    padded = pad(image, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def extract_features(image: Tensor) -> Tensor:
    """Band-pass filter `image`."""
    low_pass = smooth_image(image)
    return low_pass - (1 - LOW_FREQUENCY_GAIN) * smooth_image(smooth_image(low_pass))


def compute_similarity(first: Tensor, second: Tensor) -> Tensor:
    """Return 1 for equal features and about 0 for unrelated ones. The batch sizes broadcast."""
    dims = (-3, -2, -1)
    energy = first.square().mean(dims) + second.square().mean(dims)
    return (2 * (first * second).mean(dims) + FLAT_ENERGY) / (energy + FLAT_ENERGY)


def search_scale(template: Tensor, reference: Tensor, height: float, width: float) -> list[Match]:
    """Return the two best distinct positions of a window of `height` and `width`."""
    size = template.shape[-2:]
    rows, columns = round(size[0] / height), round(size[1] / width)
    features = extract_features(resize_preview(reference, (rows, columns)))
    energy = features.square().mean(1, keepdim=True)
    energy = avg_pool2d(avg_pool2d(energy, (size[0], 1), 1), (1, size[1]), 1)[0, 0]
    product = conv2d(features, template)[0, 0] / template.numel()
    similarity = (2 * product + FLAT_ENERGY) / (energy + template.square().mean() + FLAT_ENERGY)
    matches = []
    for _ in range(2):
        top, left = divmod(int(similarity.argmax()), similarity.shape[1])
        window = Window(top / rows, left / columns, height, width)
        matches.append(Match(float(similarity[top, left]), window))
        nearby_rows = slice(max(top - size[0] // 2, 0), top + size[0] // 2 + 1)
        similarity[nearby_rows, max(left - size[1] // 2, 0) : left + size[1] // 2 + 1] = -1
    return matches


class WindowComparison:
    """Compares `image` with windows of about the size of `window`, at their common detail."""

    def __init__(self, image: Tensor, reference: Tensor, window: Window, max_side: int) -> None:
        window_area = window.height * window.width * reference.shape[-2:].numel()
        side = math.sqrt(min(max_side**2, window_area, image.shape[-2:].numel()))
        self.size = height, width = scale_to_side(image, side)
        self.features = extract_features(resize_preview(image, self.size))
        reference_size = round(height / window.height), round(width / window.width)
        self.reference = resize_preview(reference, reference_size)

    def __call__(self, windows: Tensor) -> Tensor:
        samples = sample_windows(self.reference, windows, self.size, "bicubic")
        # The VAE's padding distorts the outermost latent pixels.
        interior = (..., *(slice(1, -1) if side > 4 else slice(None) for side in self.size))
        return compute_similarity(self.features[interior], extract_features(samples)[interior])


def match_window(image: Tensor, reference: Tensor, window: Window) -> Match:
    compare = WindowComparison(image, reference, window, COMPARISON_SIDE)
    return Match(float(compare(torch.tensor([window]).float())), window)


def refine_window(image: Tensor, reference: Tensor, window: Window, max_side: int) -> Window:
    """Pattern search over position and scale."""
    compare = WindowComparison(image, reference, window, max_side)
    offsets = [(0, 0, 0), *torch.eye(3).tolist(), *(-torch.eye(3)).tolist()]
    moves = torch.tensor([(y - grow, x - grow, 2 * grow, 2 * grow) for y, x, grow in offsets])
    best, step = torch.tensor(window).float(), MAX_REFINEMENT_STEP
    for _ in range(MAX_REFINEMENT_COUNT):
        windows = best + step / max(compare.size) * moves * best[2:].repeat(2)
        index = compare(windows).argmax()
        best, step = windows[index], step if index else step / 2
        if step < MIN_REFINEMENT_STEP:
            break
    return Window(*best.tolist())


def are_windows_close(first: Window, second: Window) -> bool:
    triples = zip(first, second, first[2:] * 2, strict=True)
    return all(abs(a - b) < side / 4 for a, b, side in triples)


def select_distinct_matches(matches: Iterable[Match], count: int) -> list[Match]:
    """Return the best `count` matches, without those that repeat a better one's window."""
    distinct: list[Match] = []
    for match in sorted(matches, reverse=True):
        if not any(are_windows_close(match.window, other.window) for other in distinct):
            distinct.append(match)
        if len(distinct) == count:
            break
    return distinct


def search_reference(image: Tensor, reference: Tensor) -> Iterator[Match]:
    template = extract_features(resize_preview(image, scale_to_side(image, SEARCH_SIDE)))
    height, width = (image.shape[axis] / reference.shape[axis] for axis in (-2, -1))
    height, width = height / max(height, width), width / max(height, width)
    while height * width * reference.shape[-2:].numel() >= MIN_WINDOW_SIDE**2:
        yield from search_scale(template, reference, height, width)
        height, width = height / SCALE_RATIO, width / SCALE_RATIO


def is_significant(match: Match, reference: Tensor) -> bool:
    """A small window has few samples, so it needs a higher similarity."""
    top, left, height, width = match.window
    side = min(math.sqrt(height * width * reference.shape[-2:].numel()), COMPARISON_SIDE)
    overhang = max(-top, -left, top + height - 1, left + width - 1)
    return overhang < FRAME_TOLERANCE and match.similarity > MIN_SIMILARITY + SIDE_PENALTY / side


def is_whole_frame(window: Window) -> bool:
    """Return whether `window` differs from the frame by at most a centered trim of one side."""
    top, left, height, width = window
    center_offset = max(abs(top + height / 2 - 0.5), abs(left + width / 2 - 0.5))
    smaller_trim, larger_trim = sorted((abs(height - 1), abs(width - 1)))
    return max(center_offset, smaller_trim / 2) < LOCATION_ERROR and larger_trim < FRAME_TOLERANCE


def locate_image(image: Tensor, references: Sequence[Tensor]) -> tuple[int, list[Window]] | None:
    """Return the index of the reference that contains `image`, and the window, or None.

    There are several windows, best first, if `image` is flat or repetitive.
    """
    candidates = [
        (match, index)
        for index, reference in enumerate(references)
        for match in select_distinct_matches(search_reference(image, reference), CANDIDATE_COUNT)
    ]
    matches: dict[int, list[Match]] = defaultdict(list)
    for (_, window), index in sorted(candidates, reverse=True)[: 2 * CANDIDATE_COUNT]:
        refined = refine_window(image, references[index], window, COMPARISON_SIDE)
        match = match_window(image, references[index], refined)
        if is_significant(match, references[index]):
            matches[index].append(match)
    if not matches:
        return None
    index = max(matches, key=lambda index: max(matches[index]))
    distinct = select_distinct_matches(matches[index], CANDIDATE_COUNT)
    if is_whole_frame(distinct[0].window):
        return index, [Window()]
    threshold = distinct[0].similarity - AMBIGUITY_MARGIN
    best = refine_window(image, references[index], distinct[0].window, ALIGNMENT_SIDE)
    return index, [best, *(window for similarity, window in distinct[1:] if similarity > threshold)]
