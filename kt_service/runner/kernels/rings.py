"""Rings, which keep a convolution's last inputs, each at its position modulo the ring's places.

A ring has a place for each position that the convolution covers, and one more for each that may be taken back.
"""

import torch
from torch import Tensor


def pass_through(ring: Tensor, x: Tensor, length: int, earlier: int) -> Tensor:
    """Keeps the last rows of x, which ends a sequence of that length. Gives x behind so many rows from before it."""
    start, places = length - len(x), len(ring)
    positions = torch.arange(start - earlier, length, device=x.device)
    before = positions[:earlier]
    joined = torch.cat((ring[before % places].masked_fill_(before[:, None] < 0, 0), x))
    ring[positions[earlier:][-places:] % places] = x[-places:]
    return joined
