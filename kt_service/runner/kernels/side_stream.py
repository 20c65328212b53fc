"""A branch of a step, for small launches that need not wait for the others: LoRA's, or a shared expert's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any


class SideStream:
    """The CUDA stream on which a branch is queued. This one keeps it in order with all other work."""

    def fork(self) -> AbstractContextManager[Any]:
        """Work inside follows all that came before, and may run beside what comes until `join`."""
        return nullcontext()

    def join(self) -> None:
        pass


IN_ORDER = SideStream()
