"""Long work on the engine core's thread, one piece of it between two steps, so that the core keeps answering."""

from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from kt_service.common.errors import RequestError, ServiceError, StartError

Result = TypeVar("Result")
Task = Generator[None, None, Result]  # it yields wherever the core may take a step


class BackgroundTasks:
    """Tasks run one after the other, in the order of their coming."""

    def __init__(self) -> None:
        self._queue: deque[tuple[str, Task[Any], Future[Any]]] = deque()
        self._worker = ThreadPoolExecutor(1, "kt-weights")

    @property
    def is_busy(self) -> bool:
        return bool(self._queue)

    def add(self, field: str, task: Task[Result]) -> Future[Result]:
        """Queues a task. A refusal is blamed on the request's `field`."""
        answer: Future[Result] = Future()
        answer.set_running_or_notify_cancel()
        self._queue.append((field, task, answer))
        return answer

    def poll(self) -> None:
        if not self._queue:
            return
        field, task, answer = self._queue[0]
        try:
            return next(task)
        except StopIteration as end:
            answer.set_result(end.value)
        except (RequestError, ServiceError) as error:
            answer.set_exception(error)
        except Exception as error:  # whatever it is, the task has left things in order
            problem = str(error) if isinstance(error, StartError) else f"{type(error).__name__}: {error}"
            answer.set_exception(RequestError(field, problem))
        self._queue.popleft()

    def aside(self, work: Callable[..., Result], *arguments: Any) -> Task[Result]:
        """Runs `work` on another thread, as a task that ends with it."""
        return until(self._worker.submit(work, *arguments))

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        while self._queue:
            self._queue.popleft()[2].set_exception(ServiceError("the model was closed first"))


def until(future: Future[Result]) -> Task[Result]:
    while not future.done():
        yield
    return future.result()
