"""A process whose end we must notice, whether or not we started it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from kt_service.common.errors import ServiceError, StartError

EXIT_SECONDS = 0.5  # from a failing process's closing its sockets to the news of its end


class Watched(ABC):
    @abstractmethod
    def fileno(self) -> int:
        """This descriptor becomes readable when there is news of the process."""

    @abstractmethod
    def failure(self, within: float) -> StartError | ServiceError | None:
        """Says why the process ended, unless we closed it or it still runs after `within` seconds."""

    @abstractmethod
    def close(self) -> None: ...

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Those who depend on the process only see that it is gone. If it is, this raises the reason instead."""
        try:
            yield
        except (StartError, ServiceError) as error:
            if cause := self.failure(within=EXIT_SECONDS):
                raise cause from error
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
