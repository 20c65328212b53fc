"""Writes the header that holds GGUF's five grids, as the `gguf` package defines them. CMake runs this."""

import math
import sys
from pathlib import Path

import numpy as np
from gguf import quants


def definition(name: str) -> str:
    source = getattr(quants, name)
    source.init_grid()
    entries, width = source.grid_shape
    numbers = np.searchsorted(source.grid_map, source.grid.reshape(entries, width))
    points = (numbers << 4 * np.arange(width)).sum(1)
    unit = math.gcd(*source.grid_map)  # with smaller levels, AVX2 adds more products in 16 bits
    levels, nibbles = ", ".join(str(level // unit) for level in source.grid_map), ", ".join(map(hex, points))
    return f"constexpr Grid<{entries}, {width}> k{name.title().replace('_', '')}Grid{{{{{levels}}}, {{{nibbles}}}}};\n"


if __name__ == "__main__":
    Path(sys.argv[1]).parent.mkdir(exist_ok=True)
    Path(sys.argv[1]).write_text("".join(map(definition, ("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"))))
