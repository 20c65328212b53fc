"""llama.cpp as a judge: its converter, its quantiser and its logits. Tests that need it skip where it is missing.

Install llama-cpp-python, and set LLAMA_CPP_SOURCE to the llama.cpp tree in its source archive.
"""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from kt_service.checkpoint.gguf.header import as_bytes

# It runs in a process of its own, since it brings its own version of the gguf package. It knows only published
# tokenizers, so the files get none.
CONVERT = """
import json, sys
from pathlib import Path
sys.path[:0] = sys.argv[1], sys.argv[1] + "/gguf-py"
import gguf
from conversion import get_model_class

def no_tokenizer(self):
    self.gguf_writer.add_tokenizer_model("none")
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])

for folder, out, options in json.loads(sys.argv[2]):
    model = get_model_class(json.loads(Path(folder, "config.json").read_text())["architectures"][0])
    model.set_vocab, model.no_mtp = no_tokenizer, options.pop("no_mtp", False)
    model.mtp_only = options.pop("mtp_only", False)
    converter = model(Path(folder), gguf.LlamaFileType.MOSTLY_BF16, Path(out), eager=True, **options)
    kinds = converter.hparams.get("layer_types") or []  # transformers respells them, and the converter then misses them
    kinds[:] = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
    converter.write()
"""


def library():
    llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    llama_cpp.llama_backend_init()
    return llama_cpp


def convert_all(jobs: list[tuple[Path, Path, dict]]) -> None:
    """Each job is a checkpoint's folder, the BF16 file to write, and the converter's options."""
    if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
        pytest.skip("LLAMA_CPP_SOURCE does not name llama.cpp's source tree")
    subprocess.run([sys.executable, "-c", CONVERT, source, json.dumps(jobs, default=str)], check=True)


def quantize(source: Path, out: Path, kind: str) -> Path:
    llama = library()
    options = llama.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}"), len(os.sched_getaffinity(0))
    options.allow_requantize = True  # DeepSeek-V4 has no BF16 experts
    assert not llama.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(options))
    return out


def logits(path: Path, texts: list[list[int]], step: int, **settings) -> list[np.ndarray]:
    """Of every token of each text, which goes in `step` tokens at a time. `settings` are the context's."""
    llama, longest = library(), max(map(len, texts))
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    assert model, f"llama.cpp cannot load {path}"
    options = llama.llama_context_default_params()
    options.n_ctx = options.n_batch = options.n_ubatch = -(-longest // 256) * 256
    for name, value in ({"n_threads": 1, "n_threads_batch": 1} | settings).items():
        setattr(options, name, value)
    vocabulary, batch = (
        llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model)),
        llama.llama_batch_init(step, 0, 1),
    )
    results = []
    for text in texts:
        context, rows = llama.llama_init_from_model(model, options), []
        for first in range(0, len(text), step):
            batch.n_tokens = len(tokens := text[first : first + step])
            for place, token in enumerate(tokens):
                batch.token[place], batch.pos[place], batch.logits[place] = token, first + place, True
                batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
            assert not llama.llama_decode(context, batch)
            rows.append(np.ctypeslib.as_array(llama.llama_get_logits(context), (len(tokens), vocabulary)).copy())
        results.append(np.concatenate(rows))
        llama.llama_free(context)
    llama.llama_batch_free(batch)
    llama.llama_model_free(model)
    return results


def values_of(tensor):
    if tensor.dtype == "I32":
        return tensor.read()
    rows = as_bytes(tensor)
    return gguf.dequantize(rows.read().reshape(rows.shape), gguf.GGMLQuantizationType[tensor.dtype])


def token_logprobs(logits, texts):
    pairs = zip(map(torch.from_numpy, logits), map(torch.tensor, texts), strict=True)
    return torch.cat([rows[:-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0] for rows, ids in pairs])
