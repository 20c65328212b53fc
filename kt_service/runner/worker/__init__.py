"""Computes one step of a model: inputs, layers, sampling; and plans the memory for it."""

from kt_service.runner.lora.adapters import LoadedAdapter
from kt_service.runner.worker.long_prefill import LongPrefill
from kt_service.runner.worker.outputs import ChunkResult, Outputs
from kt_service.runner.worker.runner import Runner
from kt_service.runner.worker.start import start_runner

__all__ = ["ChunkResult", "LoadedAdapter", "LongPrefill", "Outputs", "Runner", "start_runner"]
