"""Small random checkpoints with an MTP head, in the published layouts, and the references that judge a head."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.runner.models import deepseek_v4, grouped_query, qwen4
from tests.runner.models import test_deepseek_v2 as deepseek_v2
from tests.runner.models import test_qwen3_5_moe as qwen3_5
from tests.runner.models.test_qwen3_next import write_qwen3_next
from tests.support.checkpoints import RandomWeights, read_weights, replace_weights, write_checkpoint

QWEN = ("qwen3_5_moe", "qwen3_next", "qwen4_exp", "qwen4_moe")
FAMILIES = (*QWEN, "deepseek_v3", "glm4_moe", "glm4_moe_lite", "deepseek_v4")
IN_TRANSFORMERS = ("qwen4_moe", "deepseek_v3", "glm4_moe")  # whose heads its MtpModel runs
INDEX_HEADS = 12  # with few, many blocks score 0, and transformers chooses among those otherwise


def write_with_head(folder, family="qwen3_5_moe", **changes):
    """In BF16. As in Qwen3.5's release, the model's experts are stacked and the head's are not."""
    if family in QWEN:
        with patch.object(qwen4, "INDEX_HEADS", INDEX_HEADS):
            return _write_qwen(folder, family, changes)
    if family == "deepseek_v4":
        return _write_deepseek_v4(folder, deepseek_v4.CONFIG | changes)
    if family == "glm4_moe":
        config, head = grouped_query.published_config(family, **changes), RandomWeights(1)
        layer, hidden = f"model.layers.{config['num_hidden_layers']}", config["hidden_size"]
        head.linear(f"{layer}.eh_proj", hidden, 2 * hidden)
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            head.norm(f"{layer}.{norm}", hidden)
        return _add(grouped_query.write_model(folder, family, **changes), head)
    config = deepseek_v2.V3 | {"model_type": family} | changes
    return write_checkpoint(folder, config, deepseek_v2.random_weights(config))


def _write_qwen(folder, family, changes):
    head, hidden, layer = RandomWeights(1), qwen3_5.HIDDEN, "mtp.layers.0"
    qwen3_5.add_attention(head, f"{layer}.self_attn")
    qwen3_5.add_moe(head, f"{layer}.mlp", fused=family.startswith("qwen4"))
    head.norm("mtp.pre_fc_norm_embedding", hidden, mean=0)
    if not family.startswith("qwen4"):
        head.linear("mtp.fc", hidden, 2 * hidden)
        for norm in ("pre_fc_norm_hidden", "norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
            head.norm(f"mtp.{norm}", hidden, mean=0)
        if family == "qwen3_next":
            return _add(write_qwen3_next(folder, **changes), head)
        return write_checkpoint(folder, qwen3_5.published_config(**changes), qwen3_5.random_weights() | head)
    head.norm("mtp.pre_fc_norm_hidden", qwen4.STREAMS * hidden, mean=0)
    for part in ("embedding", "hidden"):
        head.linear(f"mtp.fc_{part}", hidden, hidden)
    for block in ("attn", "mlp"):
        qwen4.add_gate(head, f"{layer}.{block}_hyper_connection")
    qwen4.add_gate(head, "mtp.hyper_connection_mixer", injects=False)
    qwen4.add_indexer(head, f"{layer}.self_attn.indexer")
    has_ngrams = changes.get("ple_layer_ids") != []
    model = {name: tensor for name, tensor in qwen4.random_weights().items() if has_ngrams or ".ple." not in name}
    config = qwen4.published_config(family, indexer_n_heads=INDEX_HEADS, **changes)
    return write_checkpoint(folder, config, model | head)


def _write_deepseek_v4(folder, config):
    layers, hidden, head = config["num_hidden_layers"], config["hidden_size"], RandomWeights(1)
    torch.manual_seed(0)
    ratios, hash_layers = [*config["compress_ratios"][:layers], 0], min(layers, config["num_hash_layers"])
    longer = {"num_hidden_layers": layers + 1, "compress_ratios": ratios, "num_hash_layers": hash_layers}
    weights = deepseek_v4.random_weights(config | longer)
    weights = {name.replace(f"layers.{layers}.", "mtp.0."): tensor for name, tensor in weights.items()}
    for norm in ("enorm", "hnorm", "norm"):
        head.norm(f"mtp.0.{norm}", hidden)
    for part in "eh":
        head.linear(f"mtp.0.{part}_proj", hidden, hidden)
    head.normal("mtp.0.hc_head_fn", 4, 4 * hidden, deviation=hidden**-0.5, dtype=torch.float32)
    head.normal("mtp.0.hc_head_base", 4, dtype=torch.float32)
    return write_checkpoint(folder, config, weights | head | {"mtp.0.hc_head_scale": torch.tensor([1.3])})


def _add(folder, weights):
    replace_weights(folder, read_weights(folder) | weights)
    return folder


class Judge:
    """A head's equations written out, around a model of transformers that has only the head's layer and last norm."""

    def __init__(self, folder, dtype=torch.float32):
        self._config = json.loads((folder / "config.json").read_text())
        self._text, self._family = self._config.get("text_config", self._config), self._config["model_type"]
        self._weights, self._dtype = read_weights(folder), dtype
        self._has_streams = self._family in ("qwen4_exp", "qwen4_moe", "deepseek_v4")
        self._prefix = f"model.layers.{self._text['num_hidden_layers']}."
        self._prefix = "mtp." if self._family in QWEN else "mtp.0." if self._has_streams else self._prefix
        self._model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        self._head = self._load_head()

    @torch.inference_mode()
    def logits(self, text, depth=0):
        """The first draft's at each position that has a next token, and then those of `depth` further drafts.

        The model sees all but the last `depth + 1` tokens. Those stand for its own token and for the drafts.
        """
        ids = torch.tensor(text)[None]
        states = self._run(self._model, ids[:, : -depth - 1])[0]
        for _ in range(depth + 1):
            own, logits = self._step(states, ids[:, 1 : states.shape[1] + 1])
            states = torch.cat((states, own[:, -1:]), 1)
        return logits[0].float()

    def _run(self, model, ids, entering=None):
        """Its state and logits. `entering` replaces the first layer's input."""
        decoder, seen = model.get_decoder(), []
        last = decoder.layers[-1] if self._has_streams else decoder.norm
        with (
            last.register_forward_hook(lambda *call: seen.append(call[2])),
            decoder.layers[0].register_forward_pre_hook(lambda *_: entering),
        ):
            logits = model(ids, use_cache=False).logits
        return seen[0], logits

    def _step(self, states, ids):
        def weight(*names):
            return self._weights[f"{self._prefix}{names[self._family in QWEN]}.weight"].double()

        def normed(x):
            return x / (x.square().mean(-1, keepdim=True) + self._text["rms_norm_eps"]).sqrt()

        offset, hidden = float(self._family in QWEN), self._text["hidden_size"]
        embedded = normed(self._model.get_input_embeddings()(ids).double())
        embedded = embedded * (offset + weight("enorm", "pre_fc_norm_embedding"))
        streams = states.double().reshape(*ids.shape, -1, hidden)
        streams = normed(streams.flatten(2)).view_as(streams) if self._family == "qwen4_exp" else normed(streams)
        streams = streams * (offset + weight("hnorm", "pre_fc_norm_hidden")).view(-1, hidden)
        if self._has_streams:
            x = streams @ weight("h_proj", "fc_hidden").T + (embedded @ weight("e_proj", "fc_embedding").T)[:, :, None]
        else:
            x = torch.cat((embedded, streams[:, :, 0]), -1) @ weight("eh_proj", "fc").T
        return self._run(self._head, ids, x.view_as(states).to(self._dtype))

    def _load_head(self):
        root = "model." if self._family != "deepseek_v4" else ""
        top = {"shared_head.norm": "norm", "norm": "norm"} | {k: k for k in ("hc_head", "hyper_connection_mixer")}
        weights = {}
        for name, tensor in self._weights.items():
            if name.startswith(self._prefix):
                own = name.removeprefix(self._prefix).removeprefix("layers.0.")
                if start := next(filter(own.startswith, top), None):
                    weights[root + own.replace(start, top[start], 1)] = tensor
                elif not own.startswith(("enorm", "hnorm", "eh_", "e_", "h_", "fc", "pre_fc", "embed", "shared_head")):
                    weights[f"{root}layers.0.{own}"] = tensor
            elif name.endswith(("embed_tokens.weight", "embed.weight", "head.weight")):
                weights[name.replace("language_model.", "")] = tensor
        config = self._text | {"num_hidden_layers": 1, "first_k_dense_replace": 0, "tie_word_embeddings": False}
        if self._family in QWEN:
            config |= {"layer_types": ["full_attention"], "ple_layer_ids": []}
        elif self._family == "deepseek_v4":
            config |= {"compress_ratios": [0], "num_hash_layers": 0}
        elif self._family == "glm4_moe_lite":
            config |= {"mlp_layer_types": ["sparse"]}
        with TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), config, weights)
            head, report = AutoModelForCausalLM.from_pretrained(folder, dtype=self._dtype, output_loading_info=True)
        assert not any(report.values()), report
        return head


class TransformersJudge(Judge):
    """All of the head is transformers' own, from the tensors' names on."""

    def _load_head(self):
        self._model._keys_to_ignore_on_load_unexpected = [
            self._prefix.replace(".", r"\.")
        ]  # it knows the releases' depths
        return MtpModel.from_pretrained(self._model).eval()

    def _step(self, states, ids):
        seen, positions = [], torch.arange(ids.shape[1])[None]
        with self._head.layers[0].mtp_block.register_forward_hook(lambda *call: seen.append(call[2])):
            x = self._head.forward_layer(0, states, positions[None] if self._has_streams else positions, None, ids)
        return seen[0] if self._has_streams else x, self._head.shared_head(x)
