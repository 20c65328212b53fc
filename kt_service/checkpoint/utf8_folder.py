"""`transformers` reads only files, and only plain UTF-8. Windows programs save UTF-16, or add a byte order mark."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kt_service.checkpoint.config import read_text


@contextmanager
def utf8_folder(folder: Path, patterns: Iterable[str], read: Callable[[Path], str] = read_text) -> Iterator[Path]:
    """The folder, if the files that match are what `read` gives, in UTF-8. Or else a copy that links to the rest."""
    paths = [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]
    changed = {path: data for path in paths if (data := read(path).encode()) != path.read_bytes()}
    if not changed:
        yield folder
        return
    with TemporaryDirectory() as copy:
        parents = {folder, *(path.parent for path in changed)}
        for path in {path for parent in parents for path in parent.iterdir()} - parents:
            twin = copy / path.relative_to(folder)
            twin.parent.mkdir(exist_ok=True)
            if path in changed:
                twin.write_bytes(changed[path])
            else:
                twin.symlink_to(path.absolute())
        yield Path(copy)
