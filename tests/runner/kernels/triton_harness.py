"""Runs and compiles Triton kernels without a GPU. Both work in one process, on kernels imported as usual.

    def test_it_equals_its_reference(triton_device):  # a fixture: the CPU, interpreted; then a GPU, marked `gpu`
        x = torch.randn(5, 40).to(triton_device)
        torch.testing.assert_close(gpu.double(x), reference.double(x))

    @every_target  # sm_86 in CI; sm_89, sm_90 and sm_120 are marked `long`
    def test_it_compiles(target):
        with compiled_for(target) as kernels:  # each launch is compiled and checked, and nothing runs
            gpu.double(torch.empty(64, 2048))  # CPU tensors of a real model's sizes
        assert "ld.global.v4" in kernels[0].asm["ptx"] and not resources(kernels[0])["STACK"]

`with interpreted():` does what the fixture does for the CPU. It differs from Triton's own interpreter in these ways:
- BF16 arithmetic, dots and rounding are those of a GPU, and an FP32 dot is TF32 unless it asks for more.
- `torch.empty`, and masked loads without `other`, give NaN (integers: their largest value).
- A load or store outside the storage of the launch's tensors fails, unless the kernel makes pointers from integers.
- Programs run from last to first, so that one that relies on an earlier one fails.

Inline assembly runs in `ptx.py`, and libdevice cannot be interpreted. This file reaches into Triton's internals.
"""

import inspect
import itertools
import re
import subprocess
import tempfile
import time
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache
from types import MethodType, SimpleNamespace
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.jit import JITFunction

from tests.runner.kernels.ptx import run_assembly

SHARED_BYTES = 99 * 1024  # the most that a block gets on an RTX 3090, 4090 or 5090
TARGETS = [86, *(pytest.param(target, marks=pytest.mark.long) for target in (89, 90, 120))]
every_target = pytest.mark.parametrize("target", TARGETS, ids="sm_{}".format)


def _absent_gpu(target):
    gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{target}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", target, 32),
    )
    return patch.object(driver, "_active", gpu)


@contextmanager
def variants_launched():
    """Gives the set of kernels that Triton would compile for the launches inside. None is compiled or run."""
    variants = set()

    def note(function, key, *_):
        variants.add((function.fn.__module__, function.fn.__name__, key))

    # No test compiles for this target, so Triton has nothing cached.
    with _absent_gpu(80), patch.object(JITFunction, "_do_compile", note):
        yield variants


@contextmanager
def compiled_for(target):
    """Gives the list of distinct compiled kernels, which grows with the launches inside."""
    kernels, run = [], JITFunction.run

    def compile_only(function, *args, grid, warmup, **options):
        kernel = run(function, *args, grid=grid, warmup=True, **options)
        if not warmup and kernel not in kernels:
            _check(kernel)
            kernels.append(kernel)

    with _absent_gpu(target), patch.object(JITFunction, "run", compile_only):
        yield kernels
    assert kernels, "nothing was launched"


def _check(kernel):
    assert kernel.metadata.shared <= SHARED_BYTES, f"{kernel.name} takes {kernel.metadata.shared} B of shared memory"
    # On Hopper, a loop's next step may overwrite a left operand that is still being read (triton-lang/triton#9433).
    reads_registers = re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", kernel.asm["ptx"])
    stays_in_flight = re.search(r"wgmma\.wait_group\S* [1-9]", kernel.asm["ptx"])
    assert not (reads_registers and stays_in_flight), f"{kernel.name} does not wait for a dot that reads registers"


def resources(kernel):
    """Of each thread: REG, its registers, and STACK, the bytes that it spills."""
    return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", _dump(kernel, "-res-usage"))}


def machine_code(kernel):
    return _dump(kernel, "-sass")


def _dump(kernel, what):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, file.name], text=True)


@contextmanager
def interpreted():
    """Launches inside it run on CPU tensors, in any thread."""
    with ExitStack() as stack:

        def replace(owner, name, value):
            stack.enter_context(patch.object(owner, name, value, create=True))

        builder = _Builder()
        replace(interpreter, "interpreter_builder", builder)
        replace(interpreter.interpreter_semantic, "builder", builder)
        replace(interpreter, "_get_np_dtype", _numpy_type)
        stack.callback(interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        replace(tl.extra.cuda, "globaltimer", lambda: tl.full((), time.perf_counter_ns(), tl.int64))
        replace(tl.tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
        replace(JITFunction, "run", lambda function, *args, **options: builder.launch(function, *args, **options))
        replace(JITFunction, "__call__", lambda function, *args, **options: _body(function.fn)(*args, **options))
        replace(JITFunction, "__get__", lambda function, x, _: function if x is None else MethodType(function, x))
        stack.callback(torch._C._set_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch._C._set_deterministic_algorithms(True, warn_only=True)  # for its filling of new tensors
        yield


@contextmanager
def bytes_loaded(tensor):
    """Interprets the launches inside. Gives a list of how many of the tensor's bytes each load has asked for."""
    counts, load, start = [], _Builder.create_masked_load, tensor.data_ptr()

    def counted(builder, pointers, mask, *others, **options):
        addresses = np.unique(pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)])
        inside = (start <= addresses) & (addresses < start + tensor.nbytes)
        counts.append(int(inside.sum()) * pointers.get_element_ty().primitive_bitwidth // 8)
        return load(builder, pointers, mask, *others, **options)

    with patch.object(_Builder, "create_masked_load", counted), interpreted():
        yield counts


@cache
def _body(function):
    return interpreter.FunctionRewriter(function).rewrite_ast()


_stock_numpy_type = interpreter._get_np_dtype
_SMALL_FLOATS = {"bf16": np.dtype(ml_dtypes.bfloat16), "fp8e4nv": np.dtype(ml_dtypes.float8_e4m3fn)}


@cache
def _scalar_numpy_type(name):
    return _SMALL_FLOATS.get(name) or _stock_numpy_type(tl.dtype(name))


def _numpy_type(dtype):
    return np.dtype(np.uint64) if dtype.scalar.is_ptr() else _scalar_numpy_type(dtype.scalar.name)


def _bits(handle):
    """Newer releases' loads and stores refuse the types of ml_dtypes."""
    return handle.data.view(f"u{handle.data.itemsize}")


def _argument(value):
    if isinstance(value, float):
        return tl.tensor(TensorHandle(np.array([value], np.float32), tl.float32), tl.float32)
    return interpreter._implicit_cvt(value)


def _tensors_in(values):
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors_in(value)
        elif isinstance(value, torch.Tensor):
            yield value


class _Builder(interpreter.InterpreterBuilder):
    def __init__(self):
        super().__init__()
        self.options = interpreter.InterpreterOptions(sanitize_overflow=False)  # it is slow, and asserts nothing

    def launch(self, function, *args, grid, warmup, **options):
        bound = inspect.signature(function.fn).bind(
            *args, **{k: options[k] for k in function.arg_names if k in options}
        )
        if warmup:
            return
        bound.apply_defaults()
        grid = (*(grid(bound.arguments) if callable(grid) else grid), 1, 1)[:3]
        assert max(grid[1:]) < 1 << 16, f"CUDA refuses the grid {grid}"
        storages = [tensor.untyped_storage() for tensor in _tensors_in(bound.arguments.values())]
        self._storages = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in storages]
        values = {
            p.name: v if p.is_constexpr else _argument(v) for p in function.params for v in [bound.arguments[p.name]]
        }
        self.set_grid_dim(*grid)
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            for program in itertools.product(*(reversed(range(size)) for size in grid)):
                self.set_grid_idx(*program)
                _body(function.fn)(**values)

    def _check_bounds(self, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data.astype(bool), pointers.data.shape)]
        if self._storages is None or not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if not any(start <= low and high < end for start, end in self._storages):
            inside = np.any([(start <= addresses) & (addresses < end) for start, end in self._storages], 0)
            assert inside.all(), f"program {self.grid_idx} reaches outside its tensors"

    def create_int_to_ptr(self, value, dtype):
        self._storages = None
        return super().create_int_to_ptr(value, dtype)

    def create_masked_load(self, pointers, mask, other, *_, **__):
        self._check_bounds(pointers, mask)
        dtype = pointers.get_element_ty()
        if other is None:
            garbage = np.nan if dtype.is_floating() else dtype.get_int_max_value() if dtype.is_int() else 0
            other = TensorHandle(np.full(pointers.data.shape, garbage, _numpy_type(dtype)), dtype)
        loaded = interpreter._interpreter.load(pointers.data, mask.data.astype(bool), _bits(other), _bits(other).dtype)
        return TensorHandle(loaded.view(_numpy_type(dtype)), dtype)

    def create_masked_store(self, pointers, value, mask, *_):
        self._check_bounds(pointers, mask)
        interpreter._interpreter.store(pointers.data, _bits(value), mask.data.astype(bool))

    def get_bf16(self, value):
        return TensorHandle(np.array([value], ml_dtypes.bfloat16), tl.bfloat16)

    def cast_impl(self, value, dtype):
        return TensorHandle(value.data.astype(_numpy_type(dtype)), dtype.scalar)

    def create_fp_to_fp(self, value, dtype, rounding):
        assert rounding != interpreter._ir.ROUNDING_MODE.RTZ, "only rounding to nearest is modelled"
        return self.cast_impl(self.cast_impl(value, tl.float32), dtype)

    def create_maxnumf(self, left, right):
        return self.binary_op(left, right, np.fmax)

    def create_minnumf(self, left, right):
        return self.binary_op(left, right, np.fmin)

    def create_fma(self, x, y, z):
        return TensorHandle((x.data.astype(float) * y.data.astype(float) + z.data).astype(z.data.dtype), z.dtype.scalar)

    def create_inline_asm(self, code, constraints, operands, types, is_pure, pack):
        result = run_assembly(code, [operand.data for operand in operands], _numpy_type(types[0]), pack)
        return SimpleNamespace(get_result=lambda _: TensorHandle(result, types[0].scalar))

    def create_dot(self, left, right, total, precision, _):
        factors = [x.data.astype(total.data.dtype) for x in (left, right)]
        if left.dtype.scalar.is_fp32() and precision == interpreter._ir.INPUT_PRECISION.TF32:
            factors = [(x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in factors]
        return TensorHandle(np.matmul(*factors) + total.data, total.dtype.scalar)
