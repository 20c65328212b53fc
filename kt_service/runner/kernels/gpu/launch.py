"""Launches a Triton kernel again without the host's search for its compilation, which takes longer than the launch."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import triton
from torch import Tensor

COMPILERS = 8  # threads. Part of a compilation is Python, so more would only wait for each other
_only_compiles = ContextVar("only_compiles", default=False)


@contextmanager
def compiling() -> Iterator[None]:
    """Inside it, a `Launch` runs nothing. Their kernels are compiled side by side, and are ready when it ends.

    One that fails is left to its next launch: before 3.11.8, Python's parser may fail when two threads use it.
    """
    threads = ThreadPoolExecutor(min(COMPILERS, len(os.sched_getaffinity(0))))
    with threads, triton.AsyncCompileMode(threads, ignore_errors=True):
        token = _only_compiles.set(True)
        try:
            yield
        finally:
            _only_compiles.reset(token)


class Launch:
    """A kernel with its last arguments fixed, which must include every `tl.constexpr`.

    Each other argument is always None, always a tensor on one device, a 32-bit integer that is not specialised on, or a
    tuple of 32-bit multiples of 16.
    """

    def __init__(self, kernel: Any, *fixed: object, **options: int | None) -> None:
        self._kernel, self._fixed, self._options = kernel, fixed, options
        self._compiled: dict[tuple, Any] = {}

    def __call__(self, grid: tuple[int, int, int], *arguments: Tensor | int | tuple[int, ...] | None) -> None:
        kinds = tuple([(one.dtype, one.data_ptr() % 16 == 0) for one in arguments if isinstance(one, Tensor)])
        if compiled := self._compiled.get(kinds):
            compiled[grid](*arguments, *self._fixed)
        elif _only_compiles.get():
            self._kernel.warmup(*arguments, *self._fixed, grid=grid, **self._options)
        else:
            self._compiled[kinds] = self._kernel[grid](*arguments, *self._fixed, **self._options)
