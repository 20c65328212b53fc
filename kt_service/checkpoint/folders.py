"""Temporary folders, for libraries that read only files and only plain UTF-8."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

from kt_service.checkpoint.config import read_text


def files_in(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


@contextmanager
def linked_folder(files: Mapping[str, Path | bytes]) -> Iterator[Path]:
    """Makes a temporary folder in which each name links to its path, or holds its bytes."""
    with TemporaryDirectory(prefix="kt-links-") as folder:
        for name, content in files.items():
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            else:
                path.symlink_to(content)
        yield Path(folder)


def utf8_folder(
    folder: Path, patterns: Iterable[str], read: Callable[[Path], str] = read_text
) -> AbstractContextManager[Path]:
    """Shows the files that match as `read` gives them, in UTF-8. Windows programs save UTF-16 or a byte order mark."""
    changed = {path: data for path in files_in(folder, patterns) if (data := read(path).encode()) != path.read_bytes()}
    if not changed:
        return nullcontext(folder)
    parents = {folder, *(path.parent for path in changed)}
    paths = {path for parent in parents for path in parent.iterdir()} - parents
    return linked_folder({str(path.relative_to(folder)): changed.get(path, path.absolute()) for path in paths})
