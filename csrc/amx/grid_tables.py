"""Writes the header that holds the five grids of the `gguf` package. CMake runs this.

A point's levels fill two bytes, in several ways. Grids of more than 256 points are renumbered so that the second byte
is the first plus the low byte of the index, which halves the lookups on AVX-512. Converted folders store those indices.
"""

import math
import sys
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
from gguf import quants


def spellings(levels: list[int]) -> list[int]:
    """The bytes that can stand for half a point. IQ2's level 3 repeats level 0, and IQ3 has a spare bit below each."""
    if len(levels) == 4:
        codes, shifts = [(level,) if level else (0, 3) for level in levels], [0, 4, 2, 6]
    else:
        codes, shifts = [(2 * level, 2 * level + 1) for level in levels], [0, 4]
    return [sum(code << shift for code, shift in zip(choice, shifts, strict=True)) for choice in product(*codes)]


def choices_of(point: list[int]) -> dict[int, tuple[int, int]]:
    """The low bytes that the point's index may have, each with the point's two bytes."""
    pairs = product(spellings(point[:2] + point[4:6]), spellings(point[2:4] + point[6:]))
    return dict(sorted(((second - first) % 256, (first, second)) for first, second in pairs))


def renumber(choices: list[dict[int, tuple[int, int]]]) -> list[int]:
    """Gives the point that has each index: a matching, by augmenting paths."""
    holders: dict[int, list[int]] = defaultdict(list)
    room = len(choices) // 256

    def seat(point: int, tried: set[int]) -> bool:
        for low in choices[point]:
            if len(holders[low]) < room:
                holders[low].append(point)
                return True
        for low in choices[point]:
            if low not in tried:
                tried.add(low)
                for high, other in enumerate(holders[low]):
                    if seat(other, tried):
                        holders[low][high] = point
                        return True
        return False

    for point in range(len(choices)):
        seat(point, set())
    return [holders[low][high] for high in range(room) for low in range(256)]


def definition(name: str) -> str:
    source = getattr(quants, name)
    source.init_grid()
    entries, width = source.grid_shape
    points = np.searchsorted(source.grid_map, source.grid.reshape(entries, width))
    choices = [choices_of(point) for point in points.tolist()]
    if entries > 256:
        order = renumber(choices)
        pairs = [choices[point][index % 256] for index, point in enumerate(order)]
    else:
        order, pairs = list(range(entries)), [min(choice.values()) for choice in choices]
    # With smaller levels, AVX2 adds more products in 16 bits.
    levels = np.resize(source.grid_map, 4 if width == 8 else 8) // math.gcd(*source.grid_map)
    arrays = *np.transpose(pairs), levels, (points[order] << 4 * np.arange(width)).sum(1), np.argsort(order)
    members = ", ".join("{" + ", ".join(map(str, array)) + "}" for array in arrays)
    return f"constexpr Grid<{entries}, {width}> k{name.title().replace('_', '')}Grid{{{members}}};\n"


if __name__ == "__main__":
    Path(sys.argv[1]).parent.mkdir(exist_ok=True)
    Path(sys.argv[1]).write_text("".join(map(definition, ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"))))
