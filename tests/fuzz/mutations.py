"""Ways to damage a valid input. Most leave enough of it to get past the first check."""

import copy
import math

import numpy as np

EDGES = [0, 1, 2, 3, 4, 5, 6, 7, 8, 15, 16, 17, 32, 33, 64, 65, 128, 512, 528, 4096, 4097, 1 << 17, 1 << 20]
EDGES += [2**31 - 1, 2**31, 2**32 - 1, 2**32 - 2, 2**32 - 16]
VALUES = [None, True, False, "", "0", "nonsense", "é\0\n", "x" * 300, [], {}, [[]], [None], {"": {}}, 0.5, -0.0]
VALUES += [math.nan, math.inf, 1e300, -1, -(2**63), 2**63, 2**64 - 1, *EDGES]


def a_few(rng):
    return range(rng.choice([1, 1, 1, 2, 3, 6]))


def damaged_words(rng, words, places):
    """Changes some of these places of an array of 32-bit words."""
    for _ in a_few(rng):
        old = int(words[place := rng.choice(places)])
        near = [old + 1, old - 1, old + 16, old - 16, old * 2, old // 2, old ^ 1 << rng.randrange(32)]
        words[place] = rng.choice([rng.choice(EDGES), rng.choice(near), rng.getrandbits(32)]) % 2**32


def damaged_header(rng, data, header_words):
    image = np.frombuffer(data, np.uint32).copy()
    damaged_words(rng, image, range(header_words))
    return image.tobytes()


def spliced(rng, data, fragments):
    """Bytes or text, with parts cut out, repeated, or replaced by `fragments`."""
    for _ in a_few(rng):
        start = rng.randint(0, len(data))
        end = min(len(data), start + rng.choice([0, 1, 1, 4, 30, len(data)]))
        fragment = rng.choice(fragments)
        middle = rng.choice([data[:0], fragment, fragment, fragment[: len(fragment) // 2], data[start:end] * 2])
        data = data[:start] + middle + data[end:]
    return data


def damaged_bytes(rng, data):
    return spliced(rng, data, [rng.randbytes(1), rng.randbytes(8), b"\xff" * 8, b"\0", b"[" * 3000, b"\x91" * 3000])


def damaged_tree(rng, tree):
    """A copy of a JSON or msgpack value, with members dropped, added or replaced."""
    root = [copy.deepcopy(tree)]
    for _ in a_few(rng):
        places = list(_places(root))
        holder, key = rng.choice(places)
        other_holder, other_key = rng.choice(places)
        values = [rng.choice(VALUES), rng.choice(VALUES), other_holder[other_key], [holder[key]]]
        if isinstance(holder[key], int):
            values += [holder[key] + rng.choice([-4096, -2, -1, 1, 2, 4096])] * 2
        value, action = copy.deepcopy(rng.choice(values)), rng.random()
        if holder is root or action < 0.7:
            holder[key] = value
        elif action < 0.9:
            del holder[key]
        elif isinstance(holder, list):
            holder.append(value)
        else:
            holder[str(rng.choice([other_key, f"{key}x"]))] = value
    return root[0]


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)
