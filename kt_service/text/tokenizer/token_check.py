"""Refuses a weight update whose folder gives the tokens other meanings. Requests go on with the served tokenizer."""

from collections.abc import Callable, Collection
from pathlib import Path

from kt_service.checkpoint.folders import files_in, linked_folder
from kt_service.checkpoint.gguf.parts import is_gguf
from kt_service.checkpoint.kept_model import TOKENIZER_FILES, VOCABULARY_FILES, KeptModel, tokenizer_digest
from kt_service.common.errors import StartError
from kt_service.common.processes.child import Child


class TokenCheck:
    def __init__(self, kept: KeptModel) -> None:
        self._kept = kept
        self._passed: set[tuple[object, ...]] = set()  # a trainer saves the same files at every step

    def check(self, folder: Path, end_ids: Collection[int]) -> None:
        """`end_ids` are those of the folder's config. Without generation_config.json, it may name only some."""
        kept, digest = self._kept, tokenizer_digest(folder)
        has_tokenizer = digest != kept.own_tokenizer and (is_gguf(folder) or bool(files_in(folder, TOKENIZER_FILES)))
        names_all = (folder / "generation_config.json").exists()
        case = digest, names_all, *end_ids
        if case in self._passed or not (has_tokenizer or _ends_differ(end_ids, kept.config.eos_token_ids, names_all)):
            return
        # Reading a tokenizer holds the GIL for seconds, which would stall every stream.
        arguments = {"model": kept.address, "folder": str(folder) if has_tokenizer else None}
        with Child("tokenizer check", _compare, arguments | {"ends": list(end_ids), "names_all": names_all}) as child:
            difference = child.wait_ready()
        if difference:
            raise StartError(
                f"{folder} has other tokens than the served model: {difference}; restart the server to serve it"
            )
        self._passed.add(case)


def _compare(
    on_ready: Callable[[str | None], None], model: str, folder: str | None, ends: list[int], names_all: bool
) -> None:
    """Compares what the files mean, since a tokenizer that is saved again has other bytes."""
    from kt_service.text.tokenizer.tokenizer import load_tokenizer  # only the child needs transformers

    kept = KeptModel.at(model)
    with linked_folder(kept.tokenizer) as links:
        served = load_tokenizer(links, kept.trusts_code)
    old_ends, new_ends = set(kept.config.eos_token_ids), set(ends)
    if served:
        if not folder or is_gguf(Path(folder)) or files_in(Path(folder), VOCABULARY_FILES):
            brought = (folder and load_tokenizer(Path(folder), kept.trusts_code)) or served
        else:  # settings without a vocabulary speak of the served one
            settings = {path.name: path.absolute() for path in files_in(Path(folder), TOKENIZER_FILES)}
            with linked_folder(kept.tokenizer | settings) as links:
                brought = load_tokenizer(links, kept.trusts_code) or served
        for token in range(kept.config.vocab_size):
            if (new := brought.piece(token)) != (old := served.piece(token)):
                return on_ready(f"its token {token} is {_shown(new)}, not {_shown(old)}")
        for ids, tokenizer in ((old_ends, served), (new_ends, brought)):
            if tokenizer.eos_id is not None:  # it ends requests too
                ids.add(tokenizer.eos_id)
    differ = _ends_differ(new_ends, old_ends, names_all)
    on_ready(f"its end tokens are {sorted(new_ends)}, not {sorted(old_ends)}" if differ else None)


def _ends_differ(new: Collection[int], old: Collection[int], names_all: bool) -> bool:
    return set(new) != set(old) if names_all else not set(new) <= set(old)


def _shown(piece: str | None) -> str:
    return "unused" if piece is None else repr(piece)
