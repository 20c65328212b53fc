"""What the bits mean in GGUF's grid formats, where an index picks the magnitudes of 8 weights or of 4 from a table.

csrc/amx/grids.h describes the bits. As in block_formats.py, all is elementwise on tensors of uint32.
"""
# mypy: disable-error-code="assignment, var-annotated"

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from kt_service import _engine
from kt_service.runner.kernels.gpu.bits import half, permute_bytes

GRID_ZERO = tl.constexpr(64)  # the byte that means zero


@cache
def grid_table(device: torch.device) -> Tensor:
    """All five grids. With 16 bits a point, Triton does not stage their loads in shared memory, which is slower."""
    points = [point for name in sorted(_engine.GRIDS) for point in _engine.GRIDS[name][1]]
    return torch.tensor(points, dtype=torch.uint16).to(device)


@triton.constexpr_function
def is_grid(name):
    return name in _engine.GRIDS


@triton.constexpr_function
def _table_start(name):
    return sum(len(_engine.GRIDS[other][1]) for other in _engine.GRIDS if other < name)


@triton.constexpr_function
def _level_bytes(name, first, sign):
    """The bytes of four levels with that sign, as a word."""
    levels = _engine.GRIDS[name][0][first : first + 4]
    return sum(GRID_ZERO.value + sign * level << 8 * place for place, level in enumerate(levels))


@triton.jit
def unpack_grid(words, record, step, grids, NAME: tl.constexpr):
    """Gives eight words of four bytes, and the scales of all 32 weights or of each 16."""
    last, step = words[len(words) - 1], step.to(tl.uint32)
    signs = last if NAME == "iq2_s" or NAME == "iq3_s" else last & 0x0FFFFFFF ^ last << 4
    if NAME == "iq2_xs":
        highs = (record[0] >> step & 0x01010101,)
    elif NAME == "iq2_s":
        highs = (record[0] >> 2 * step & 0x03030303,)
    elif NAME == "iq3_s":
        highs = record[0] >> 2 * step & 0x01010101, record[0] >> 2 * step + 1 & 0x01010101
    else:
        highs = 0, 0

    quads, table = (), grids + _table_start(NAME)
    for octet in tl.static_range(4):
        # A selector with this bit takes its byte from the second word, which holds the negative ones.
        negative = (signs << 2 - octet if octet < 3 else signs >> 1) & 0x44444444
        if len(words) == 2:
            point = _point(table, words[0], highs[0], octet)
            selectors = (point | point << 14) & 0x33333333 | negative
            for at in tl.static_range(0, 32, 16):
                quads += (permute_bytes(_level_bytes(NAME, 0, 1), _level_bytes(NAME, 0, -1), selectors >> at),)
        else:
            for second in tl.static_range(2):
                point = _point(table, words[octet // 2], highs[octet // 2], octet % 2 + 2 * second)
                positive = permute_bytes(_level_bytes(NAME, 0, 1), _level_bytes(NAME, 4, 1), point)
                quads += (permute_bytes(positive, 0x80808080 - positive, (negative | 0x32103210) >> 16 * second),)
    return quads, _scales(last, record, step, NAME)


@triton.jit
def _point(table, low, high, BYTE: tl.constexpr):
    # The index's last two bytes copy the top bit of its second, which is clear.
    return tl.load(table + permute_bytes(low, high, 0xCC40 + 0x1111 * BYTE)).to(tl.uint32)


@triton.jit
def _scales(last, record, step, NAME: tl.constexpr):
    if NAME == "iq2_xs":
        unit, nibbles = half(record[1]) * 0.125, (last >> 28, record[0] >> 8 * step + 4)
    elif NAME == "iq2_s":
        unit, nibbles = half(record[2]) * 0.125, (record[1] >> 8 * step, record[1] >> 8 * step + 4)
    elif NAME == "iq3_s":
        unit, nibbles = half(record[1]), (record[1] >> 4 * step + 16,)
    else:
        unit, nibbles = half(record[0]) * (0.125 if NAME == "iq2_xxs" else 0.5), (last >> 28,)
    return [tl.fma((nibble & 15).to(tl.float32), 2 * unit, unit) for nibble in nibbles]
