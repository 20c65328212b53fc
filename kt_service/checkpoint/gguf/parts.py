"""The files of a model in GGUF. Where other models are a folder, its path is that of its first part.

Parts that a process holds open have no names to find each other by. The model's path is then that of a list of them.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from kt_service.common.memory_file import new_memory_file

SPLIT_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
LIST_MARK = b"parts\n"


def is_gguf(model: Path) -> bool:
    """Tells the two kinds of path that `find_model` gives apart."""
    return os.path.isfile(model)


def part_names(name: str) -> list[str]:
    """All parts of the model that a file of this name belongs to."""
    split = SPLIT_NAME.fullmatch(name)
    if not split or not 1 <= int(split["number"]) <= int(split["count"]):
        return [name]
    numbers = range(1, int(split["count"]) + 1)
    return [f"{split['stem']}-{number:05}-of-{split['count']}{split['suffix']}" for number in numbers]


def part_paths(model: Path) -> list[Path]:
    """In the hub's cache the parts are links to blobs, so no link is followed."""
    if model.is_relative_to("/proc"):
        with model.open("rb") as file:
            if file.read(len(LIST_MARK)) == LIST_MARK:
                return [Path(line) for line in file.read().decode().splitlines()]
    return [model.with_name(name) for name in part_names(model.name)]


def new_part_list(name: str, parts: Iterable[Path]) -> int:
    """The descriptor of a list of held parts. Messages call it `name`."""
    descriptor = new_named_file(name)
    os.write(descriptor, LIST_MARK + "\n".join(map(str, parts)).encode())
    return descriptor


def new_named_file(name: str) -> int:
    """A file in memory that messages call `name`, or as much of its end as the kernel keeps."""
    return new_memory_file(os.fsdecode(os.fsencode(name)[-249:]))
