"""Windows editors put a byte order mark before a file's JSON, and `transformers` cannot read past it."""

from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def without_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a temporary one with clean copies of its marked JSON files and links to all else."""
    if not (marked := set(filter(_is_marked, folder.glob("*.json")))):
        yield folder
        return
    with TemporaryDirectory() as copy:
        for path in folder.iterdir():
            if path in marked:
                Path(copy, path.name).write_bytes(path.read_bytes().removeprefix(BOM_UTF8))
            else:
                Path(copy, path.name).symlink_to(path)
        yield Path(copy)


def _is_marked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(BOM_UTF8)) == BOM_UTF8
    except OSError:  # whoever needs the file will say so
        return False
