"""Hugging Face checkpoints: which ones the model can run, and their weights."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import safetensors.torch
import torch
from model import Config, Llama

from nvdsl import kernels

# What each setting may be. The first is also what its absence means.
_SUPPORTED = {
    "model_type": ("llama", "mistral"),
    "hidden_act": ("silu",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "quantization_config": (None,),
    "rope_interleaved": (False,),
    "partial_rotary_factor": (1,),
    "rope_type": ("default", "linear", "llama3"),
}
_REQUIRED = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)


class Refused(ValueError):
    """A checkpoint or a request that the model cannot run."""


def find(name):
    """The folder of a checkpoint, which is downloaded unless `name` is one."""
    if Path(name).is_dir():
        return Path(name)
    patterns = ["*.json", "*.jinja", "*.model", "*.txt", "model*.safetensors"]
    try:
        # Its settings come first, so that no weights are fetched in vain.
        read_config(Path(huggingface_hub.hf_hub_download(name, "config.json")).parent)
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except (OSError, huggingface_hub.errors.HFValidationError) as error:
        raise Refused(f"it is no folder, and the hub does not give it: {error}") from error


def read_config(folder):
    if not (folder / "config.json").is_file():
        raise Refused("it has no config.json")
    given = json.loads((folder / "config.json").read_text())
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    given |= rope | {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
    for setting, allowed in _SUPPORTED.items():
        if given.get(setting, allowed[0]) not in allowed:
            choices = " or ".join(map(repr, allowed))
            raise Refused(f"its {setting} is {given[setting]!r}; it must be {choices}")
    for setting in _REQUIRED:
        if given.get(setting) is None:
            raise Refused(f"its config.json has no {setting}")
    heads = given["num_attention_heads"]
    head_dim = given.get("head_dim") or given["hidden_size"] // heads
    if head_dim % 8 or head_dim > 256:
        raise Refused(f"its head_dim is {head_dim}; it must be a multiple of 8 up to 256")
    window = given.get("sliding_window") if given["model_type"] == "mistral" else None
    return Config(
        vocabulary=given["vocab_size"],
        width=given["hidden_size"],
        mlp_width=given["intermediate_size"],
        layers=given["num_hidden_layers"],
        heads=heads,
        kv_heads=given.get("num_key_value_heads") or heads,
        head_dim=head_dim,
        longest=given.get("max_position_embeddings", 2048),
        eps=given.get("rms_norm_eps", 1e-6),
        rope_theta=given.get("rope_theta", 10_000.0),
        rope_scaling=None if given["rope_type"] == "default" else given,
        tied=given.get("tie_word_embeddings", False),
        window=(window - 1, 0) if window else None,
    )


def load_tokenizer(folder):
    from transformers import AutoTokenizer  # which takes seconds to import

    if not any(folder.glob("tokenizer*")):
        raise Refused("it has no tokenizer")
    return AutoTokenizer.from_pretrained(folder)


def stop_tokens(folder):
    paths = [folder / "config.json", folder / "generation_config.json"]
    found = [json.loads(path.read_text()).get("eos_token_id") for path in paths if path.is_file()]
    return {token for each in found for token in (each if isinstance(each, list) else [each])}


def named_weights(model):
    """Views of the model's weights, by the names that they have in a checkpoint."""
    config = model.config
    views = {"model.embed_tokens": model.embedding, "model.norm": model.norm}
    if not config.tied:
        views["lm_head"] = model.head
    for i, layer in enumerate(model.layers):
        q, k, v = layer.qkv.split([heads * config.head_dim for heads in config.qkv_heads])
        gate, up = layer.gate_up.chunk(2)
        own = {
            "input_layernorm": layer.attention_norm,
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": layer.out,
            "post_attention_layernorm": layer.mlp_norm,
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": layer.down,
        }
        views |= {f"model.layers.{i}.{name}": view for name, view in own.items()}
    return {f"{name}.weight": view.detach() for name, view in views.items()}


def load(folder, device, bits=16):
    """With 4 bits, the layers pass through the host's memory, and reach the device packed."""
    with torch.device(device if bits == 16 else "cpu"):
        model = Llama(read_config(folder))
    missing = named_weights(model)
    for path in sorted(folder.glob("model*.safetensors")):
        for name, tensor in safetensors.torch.load_file(path).items():
            if name.endswith("inv_freq") or (name == "lm_head.weight" and model.config.tied):
                continue
            if name not in missing:
                raise Refused(f"the model has no place for {name} in {path.name}")
            if tensor.shape != missing[name].shape or not tensor.is_floating_point():
                raise Refused(
                    f"its {name} is {tensor.dtype} {list(tensor.shape)}; "
                    f"it must be floats {list(missing[name].shape)}"
                )
            missing.pop(name).copy_(tensor)
    if missing:
        raise Refused(f"no model*.safetensors has its {next(iter(missing))}")
    if bits == 4:
        quantise(model, device)
    return model.to(device)


def rounded(weight):
    """Values from 0 to 15 as [groups, 32, outputs], and each group's scale and zero point."""
    depth = weight.shape[1]
    groups = weight.T.float().unflatten(0, (-1, depth if depth % 32 else 32))
    low, high = groups.amin(1).clamp(max=0), groups.amax(1).clamp(min=0)
    scales = ((high - low) / 15).clamp(min=1e-12).bfloat16()
    zeros = (-low / scales).round().clamp(0, 15)
    return (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15), scales, zeros


def quantise(model, device):
    """Replace the layers' matrices with packed ones on `device`."""
    for layer in model.layers:
        for name in ("qkv", "out", "gate_up", "down"):
            values, scales, zeros = rounded(getattr(layer, name).detach().to(device))
            delattr(layer, name)
            setattr(layer, name, kernels.pack_int4(values.flatten(0, 1), scales, zeros))


def save(model, source, folder):
    """Write a checkpoint with the settings and the tokenizer of the one in `source`."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        if path.is_file() and not path.name.startswith("model"):
            shutil.copyfile(path, folder / path.name)
    weights = {name: view.to("cpu", copy=True) for name, view in named_weights(model).items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
