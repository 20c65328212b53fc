"""Runs the few integer instructions that the kernels' inline assembly uses, on arrays of 32-bit registers."""

from functools import partial

import numpy as np


def _permute(low, high, selectors):
    low, high, selectors = (np.asarray(x, np.uint64)[..., None] for x in (low, high, selectors))
    places = np.arange(4, dtype=np.uint64)
    nibbles = selectors >> 4 * places
    chosen = (low | high << 32) >> 8 * (nibbles & 7) & 0xFF
    return (np.where(nibbles & 8, (chosen >> 7) * 0xFF, chosen) << 8 * places).sum(-1).astype(np.uint32)


def _dot_pair(first_byte, halves, quad, total):
    products = [(halves >> 16 * n).astype(np.int16) * (quad >> 8 * (first_byte + n) & 0xFF) for n in range(2)]
    return (total + sum(products)).astype(np.uint32)


INSTRUCTIONS = {
    "dp2a.lo.s32.u32": partial(_dot_pair, 0),
    "dp2a.hi.s32.u32": partial(_dot_pair, 2),
    "prmt.b32": _permute,
    "shl.b32": np.left_shift,
    "and.b32": np.bitwise_and,
}


def run_assembly(code, operands, dtype, pack):
    """`pack` items of each operand fill a register. They are $1 and on, and $0 is the result."""
    shape, size = operands[0].shape, operands[0].size
    registers = {f"${n}": np.resize(x, size + -size % pack).view(np.uint32) for n, x in enumerate(operands, 1)}
    for instruction in code.split(";")[:-1]:
        name, target, *sources = instruction.replace(",", " ").split()
        registers[target] = INSTRUCTIONS[name](*(registers[x] if "$" in x else np.uint32(int(x, 0)) for x in sources))
    return registers["$0"].view(dtype)[:size].reshape(shape)
