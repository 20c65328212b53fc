"""The n-gram embedding's hash and its table, as each kind of checkpoint has them, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

from kt_service.checkpoint.converter import Converter
from kt_service.checkpoint.families import read_config
from kt_service.checkpoint.ngram_tables import rows_of
from kt_service.checkpoint.tensor_files import StoredTensor
from kt_service.checkpoint.weights import open_checkpoint, open_stored, published_fingerprint
from kt_service.common.errors import StartError
from tests.runner.models.ngrams import SHARDS, rows_for
from tests.runner.models.qwen4 import published_config, write_qwen4
from tests.support.checkpoints import EOS, read_weights, replace_weights, write_config
from tests.support.gguf_models import convert
from tests.support.gguf_originals import write_original
from tests.support.releases import write_twin

PUBLISHED = Path(__file__).parents[3] / "shared/published/newer/Qwen3.8-Flash-Next"
MODULE = "model.language_model.layers.1.ple.ple_embedding"
CONSTANTS = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
TEXT = [5, 9, 200, EOS, 7, 7, 7, EOS, EOS, 3, EOS, 259, 0, 258, 12, 0, 0, 1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_qwen4(tmp_path_factory.mktemp("model"))


def embedded(model, text=TEXT):
    [table] = open_checkpoint(model, "auto").tables.values()
    return rows_for(table.open(), text)


def changed(folder, copy, tensors):
    replace_weights(shutil.copytree(folder, copy), read_weights(folder) | tensors)
    return copy


def test_the_published_constants_follow_from_the_published_config():
    if not PUBLISHED.exists():
        pytest.skip("needs the published files")
    expected = json.loads((PUBLISHED / "ngram-hash-constants.json").read_text())
    ngrams = read_config(PUBLISHED).ngrams
    assert list(map(list, *ngrams.constants)) == [expected[name] for name in CONSTANTS]
    assert (rows_of(*ngrams.constants), ngrams.row_width, ngrams.layers) == (expected["total_vocab_size"], 160, (1,))


def test_random_weights_hash_to_a_table_of_the_published_size_in_little_memory(tmp_path):
    config = published_config(ngram_vocab_size_base=20_000_000, heads_per_ngram=8, ple_embed_dim=2560)
    [table] = open_checkpoint(write_config(tmp_path, config), "dummy").tables.values()
    rows = rows_for(table.open(), range(100)).float()
    assert abs(rows.std() - 1) < 0.02 and len(rows.view(-1, 160).unique(dim=0)) > 1500


@pytest.mark.parametrize(
    "changes",
    [{}, {"eos_token_id": [259, EOS], "seed": 7}, {"ngram_size": 4, "heads_per_ngram": 2, "ple_layer_ids": [1, 2]}],
    ids=str,
)
def test_the_derived_hash_picks_the_rows_that_transformers_does(tmp_path, folder, changes):
    write_config(shutil.copytree(folder, tmp_path, dirs_exist_ok=True), published_config(**changes))
    config, weights = AutoConfig.from_pretrained(tmp_path).text_config, read_weights(folder)
    ple = {name: weights.pop(name) for name in list(weights) if ".ple." in name}
    expected = {}
    for index, layer in enumerate(number - 1 for number in config.ple_layer_ids):
        module = Qwen4ExpTextNGramEmbedding(config, config.ple_embed_dim, layer, index).bfloat16()
        own = {name: tensor for name, tensor in ple.items() if MODULE not in name}
        own[f"{MODULE}.ngram_embedding.weight"] = module.ngram_embedding.weight
        weights |= {name.replace("layers.1", f"layers.{layer}"): tensor for name, tensor in own.items()}
        expected[layer] = module(torch.tensor([TEXT]), None)[0]
    replace_weights(tmp_path, weights)
    tables = open_checkpoint(tmp_path, "auto").tables
    assert tables.keys() == expected.keys()
    assert all(torch.equal(rows_for(tables[layer].open(), TEXT), rows) for layer, rows in expected.items())


def test_stored_constants_win_and_transformers_saves_what_we_read(tmp_path, folder):
    stored = {CONSTANTS[0]: [2**62 + 1, 3, 2**61 + 5], CONSTANTS[1]: [7, 600, 5, 1, 9, 3], CONSTANTS[2]: range(6)}
    tensors = {f"{MODULE}.{name}": torch.tensor(values) for name, values in stored.items()}
    model = AutoModelForCausalLM.from_pretrained(changed(folder, tmp_path / "new", tensors), dtype=torch.bfloat16)
    expected = model.model.layers[1].ple.ple_embedding(torch.tensor([TEXT]), None)[0]
    assert torch.equal(embedded(tmp_path / "new"), expected) and not torch.equal(embedded(folder), expected)
    for is_sharded in (True, False):
        model.save_pretrained(saved := tmp_path / str(is_sharded), save_original_format=is_sharded)
        assert len(open_stored(saved).tables[1].table.parts) == (SHARDS if is_sharded else 1)
        assert torch.equal(embedded(saved), expected)


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({f"ngram_embedding.shard_{SHARDS - 1}.weight": None}, "has 1,032 rows, but its hash reaches 1,362"),
        ({f"ngram_embedding.shard_{n}.weight": None for n in range(SHARDS)}, "lacks .*shard_0.weight"),
        ({CONSTANTS[2]: torch.arange(6) + 1376}, "has 1,376 rows, but its hash reaches"),
        ({CONSTANTS[1]: torch.zeros(6, dtype=torch.int64)}, "the constants of the hash for .* are damaged"),
        ({CONSTANTS[0]: torch.ones(3)}, "layer_multipliers in .* must hold 3 numbers in I64"),
        ({"ngram_embedding.shard_0.biases": torch.ones(3)}, "holds .*shard_0.biases, which this architecture"),
    ],
)
def test_damaged_checkpoints_are_refused(tmp_path, folder, tensors, message):
    with pytest.raises(StartError, match=message):
        embedded(changed(folder, tmp_path / "new", {f"{MODULE}.{name}": one for name, one in tensors.items()}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ple_layer_ids": [0]}, "must count the layers from 1"),
        ({"ple_embed_dim": 200}, "ple_embed_dim must be a multiple of 32 and of the 6 n-gram heads"),
        ({"eos_token_id": None}, "eos_token_id is missing"),
        ({"ngram_size": 1}, "ngram_size must be a whole number of at least 2"),
        ({"ngram_vocab_size_base": 10**30}, "ngram_vocab_size_base must be at most"),
    ],
)
def test_bad_configs_are_refused(tmp_path, changes, message):
    with pytest.raises(StartError, match=message):
        read_config(write_config(tmp_path, published_config(**changes)))


def test_opening_reads_none_of_the_table_and_a_fingerprint_samples_it(tmp_path, folder, monkeypatch):
    shard = f"{MODULE}.ngram_embedding.shard_2.weight"
    other = open_stored(changed(folder, tmp_path / "new", {shard: -read_weights(folder)[shard]}))
    counts, read = [], StoredTensor.read

    def counted(tensor, *arguments):
        values = read(tensor, *arguments)
        counts.extend([len(values)] * (MODULE in tensor.name))
        return values

    monkeypatch.setattr(StoredTensor, "read", counted)
    model = open_stored(folder)
    assert not counts  # a plan may have only the headers
    assert published_fingerprint(model.experts) != published_fingerprint(other.experts) and max(counts) == 1024


def converted(source, out):
    Converter(source, out, "int8").run(1, lambda _: None, lambda _: None)
    return out


def test_a_converted_folder_holds_an_fp8_table_and_its_constants(tmp_path, folder):
    shards = {name: t.to(torch.float8_e4m3fn) for name, t in read_weights(folder).items() if ".shard_" in name}
    scale = {f"{MODULE}.ngram_embedding.weight_scale": torch.tensor([0.25]).bfloat16()}
    source = changed(folder, tmp_path / "fp8", shards | scale)
    out = converted(source, tmp_path / "out")
    shutil.rmtree(source)
    assert torch.equal(embedded(out), embedded(folder).to(torch.float8_e4m3fn).bfloat16() / 4)


@pytest.mark.parametrize("kind", ["IQ4_NL", "Q8_0", "BF16"])
def test_a_split_gguf_and_its_converted_folder(tmp_path, kind):
    original = write_original(tmp_path / "original", "qwen4_exp")
    conversion = convert(original, lambda name: kind if name.startswith("per_layer_token_embd") else "Q8_0")
    path = conversion.write(tmp_path / "model.gguf", split_max_tensors=9)
    expected = embedded(write_twin(original, tmp_path / "twin", conversion.exact))
    assert open_stored(path).tables[0].table.parts[0].codes.dtype == kind
    assert torch.equal(embedded(path), expected)
    assert torch.equal(embedded(converted(path, tmp_path / "out")), expected)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ple.head_offsets": [0, 1, 2, 3, 4, 10**6]}, "rows, but its hash reaches 1,000,239"),
        ({"ple.head_vocab_sizes": [211]}, "the constants of the hash for per_layer_token_embd.* are damaged"),
        ({"ple.layer_multipliers": 3}, "qwen4exp.ple.layer_multipliers must be a list of numbers"),
        ({"ple.layers": [0, 1]}, "qwen4exp.ple.layers must be a whole number"),
    ],
)
def test_damaged_keys_of_a_gguf_are_refused(tmp_path, keys, message):
    conversion = convert(write_original(tmp_path / "original", "qwen4_exp"))
    conversion.keys |= keys
    with pytest.raises(StartError, match=message):
        open_stored(conversion.write(tmp_path / "model.gguf"))
