"""Qwen4's n-gram embedding: its config keys, its tensors' shapes, and the constants of its hash."""

import math
from dataclasses import dataclass, field
from itertools import accumulate, count, islice
from typing import NamedTuple

from kt_service.checkpoint.config import ConfigFile
from kt_service.checkpoint.cuts import COLUMN_STEP
from kt_service.checkpoint.families.family import Shapes

MODULE = "ple"  # within a layer
WORD = (1 << 64) - 1
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # SplitMix64's step
LAYER_SEED_STEP = 10007
MAX_SIZE, MAX_HEADS, MAX_TAPS, MAX_HEAD_ROWS = 8, 64, 16, 1 << 32
GIVEN_KEYS = ("ple_layer_multipliers", "ple_head_vocab_sizes", "ple_head_offsets")  # ours, for a GGUF's constants


class HashConstants(NamedTuple):
    multipliers: tuple[int, ...]  # for a token, and for each of those before it
    sizes: tuple[int, ...]  # how many of the table's rows each head has
    offsets: tuple[int, ...]  # and where they start


@dataclass(frozen=True, kw_only=True)
class NGramConfig:
    layers: tuple[int, ...]  # it is added before each of these, from a table of that layer's own
    size: int  # the tokens of the longest n-gram, and the convolution's dilation
    heads: int  # of all lengths together. Each reads one row
    width: int  # of a token's rows together
    taps: int
    # The rest belongs to the table, and follows it in a weight update.
    end_token: int = field(compare=False, repr=False)
    constants: tuple[HashConstants, ...] = field(compare=False, repr=False)  # for each layer, if its files have none

    @property
    def row_width(self) -> int:
        return self.width // self.heads

    def shapes(self, streams: int, hidden: int) -> Shapes:
        """The tensors of one layer's module, without the table."""
        shapes: Shapes = {f"norm_{part}.weight": (streams * hidden,) for part in ("key", "query", "conv")}
        return shapes | {
            "key_proj.weight": (streams * hidden, self.width),
            "value_proj.weight": (hidden, self.width),
            "conv1d.weight": (streams * hidden, 1, self.taps),
        }


def read_ngrams(file: ConfigFile) -> NGramConfig | None:
    numbers = sorted(set(file.counts("ple_layer_ids")))
    if 0 in numbers:
        raise file.error(f"ple_layer_ids must count the layers from 1, not be {numbers}")
    # As with `layer_types`, a model may have been cut to its first layers.
    if not (layers := tuple(number - 1 for number in numbers if number <= file.count("num_hidden_layers"))):
        return None
    size = file.count("ngram_size", default=3, least=2, most=MAX_SIZE)
    heads = (size - 1) * file.count("heads_per_ngram", default=8, most=MAX_HEADS)
    width = file.count("ple_embed_dim", "hidden_size")
    if width % math.lcm(heads, COLUMN_STEP):
        raise file.error(
            f"ple_embed_dim must be a multiple of {COLUMN_STEP} and of the {heads} n-gram heads, not {width}"
        )
    if not (ends := file.token_ids("ple_eos_token_id") or file.token_ids("eos_token_id")):
        raise file.error("eos_token_id is missing, and n-grams end at it; use the config that was published")
    if not 0 <= ends[0] < 1 << 31:
        raise file.error(f"n-grams cannot end at the token {ends[0]}; use the config that was published")

    base = file.count("ngram_vocab_size_base", default=20_000_000, most=MAX_HEAD_ROWS)
    seed = file.count("seed", default=1234, least=0)
    multipliers, sizes, offsets = (tuple(file.counts(key)) for key in GIVEN_KEYS)
    primes, constants = filter(_is_prime, count(max(base, 2))), []
    for index in range(len(layers)):
        factors = multipliers or _multipliers(seed + LAYER_SEED_STEP * index, size, file.count("vocab_size"))
        rows = sizes or tuple(islice(primes, heads))
        constants.append(HashConstants(factors, rows, offsets or (0, *accumulate(rows[:-1]))))
    taps = file.count("ple_conv_kernel_size", default=4, most=MAX_TAPS)
    return NGramConfig(
        layers=layers, size=size, heads=heads, width=width, taps=taps, end_token=ends[0], constants=tuple(constants)
    )


def _multipliers(seed: int, number: int, vocabulary: int) -> tuple[int, ...]:
    """Odd numbers from SplitMix64, whose products with any token id fit 63 bits."""
    choices, multipliers = max(1, (WORD >> 1) // vocabulary // 2), []
    for step in range(2, number + 2):
        value = (seed + step * GOLDEN_RATIO) & WORD
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            value = (value ^ value >> shift) * factor & WORD
        multipliers.append(value % choices * 2 + 1)
    return tuple(multipliers)


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
