"""Launches a Triton kernel again without the host's search for its compilation, which takes longer than the launch."""

from typing import Any

from torch import Tensor


class Launch:
    """A kernel with its last arguments fixed, which must include every `tl.constexpr`.

    Each other argument is always None, always a tensor on one device, or a 32-bit integer that is not specialised on.
    """

    def __init__(self, kernel: Any, *fixed: object, **options: int | None) -> None:
        self._kernel, self._fixed, self._options = kernel, fixed, options
        self._compiled: dict[tuple, Any] = {}

    def __call__(self, grid: tuple[int, int, int], *arguments: Tensor | int | None) -> None:
        kinds = tuple([(one.dtype, one.data_ptr() % 16 == 0) for one in arguments if isinstance(one, Tensor)])
        if compiled := self._compiled.get(kinds):
            compiled[grid](*arguments, *self._fixed)
        else:
            self._compiled[kinds] = self._kernel[grid](*arguments, *self._fixed, **self._options)
