"""How a KV cache holds FP8: as E4M3 without scales, two codes to an int16.

A vector of n dims takes n / 2 words. Word i has dim i in its low byte, and dim i + n / 2 in its high byte. So the
pages are laid out as those of BF16 vectors of half the size, and a GPU can transpose them: before Blackwell, it
transposes no single bytes.
"""

import torch
from torch import Tensor

FP8_PAIRS = torch.int16
MAX_E4M3 = 448.0


def dims_in_word(dtype: torch.dtype) -> int:
    return 2 if dtype == FP8_PAIRS else 1


def to_words(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds vectors for a cache of that type. In FP8, whatever is out of range saturates, NaN included."""
    if dtype != FP8_PAIRS:
        return x.to(dtype)
    codes = x.nan_to_num(MAX_E4M3).clamp_(-MAX_E4M3, MAX_E4M3).to(torch.float8_e4m3fn).view(torch.uint8)
    return torch.stack(codes.chunk(2, -1), -1).flatten(-2).view(FP8_PAIRS)


def from_words(words: Tensor) -> Tensor:
    """A cache's vectors in BF16, which holds every E4M3 value."""
    if words.dtype != FP8_PAIRS:
        return words
    return words.contiguous()[..., None].view(torch.float8_e4m3fn).bfloat16().mT.flatten(-2)
