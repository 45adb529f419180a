"""Time examples/llama against the same model in plain torch, on random weights of real shapes.

    python scripts/llama.py [ROW ...]

The baseline's layer and its head are each compiled by `torch.compile`, with cuDNN's attention. Both
sides share their weights, run a whole step as one CUDA graph, and take turns.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples" / "llama"))
import generate
import train
from model import Config, Llama, rope_table

LLAMA_1B = Config(128_256, 2048, 8192, 16, 32, 8, 64, longest=131_072, tied=True)
LLAMA_8B = Config(128_256, 4096, 14_336, 32, 32, 8, 128, longest=8192)
PAIRS, BURST_SECONDS = 5, 1.0  # at the power limit, the clock swings for most of a second


@torch.no_grad()
def random_model(config):
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = Llama(config)
    for weight in model.parameters():
        mean, deviation = (1, 0.1) if weight.ndim == 1 else (0, weight.shape[1] ** -0.5)
        weight.normal_(mean, deviation)
    return model


def random_tokens(config, *shape):
    return torch.randint(config.vocabulary, shape, device="cuda")


def rotate(x, angles):
    (low, high), (cos, sin) = x.chunk(2, -1), angles.chunk(2, -2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


@torch.compile(fullgraph=True, dynamic=False)
def torch_layer(layer, x, update, angles, cache, positions):
    """The sum `x + update` waits for the next norm, so that the compiler can fuse the two."""
    config, x = layer.config, x + update
    qkv = F.linear(F.rms_norm(x, [config.width], layer.attention_norm, config.eps), layer.qkv)
    q, k, v = qkv.unflatten(2, (-1, config.head_dim)).split(config.qkv_heads, 2)
    q, k, v = (each.transpose(1, 2) for each in (rotate(q, angles), rotate(k, angles), v))
    is_decoding = x.shape[1] == 1
    if cache:
        cache[0][:, :, positions], cache[1][:, :, positions] = k, v
    k, v = cache if is_decoding else (k, v)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=not is_decoding, enable_gqa=True)
    x = x + F.linear(mixed.transpose(1, 2).flatten(2), layer.out)
    normal = F.rms_norm(x, [config.width], layer.mlp_norm, config.eps)
    gate, up = F.linear(normal, layer.gate_up).chunk(2, -1)
    return x, F.linear(F.silu(gate) * up, layer.down)


@torch.compile(fullgraph=True, dynamic=False)
def torch_head(x, update, gain, weight, eps, targets):
    """The loss, or without targets the last logits and the likeliest tokens."""
    if targets is None:
        x, update = x[:, -1], update[:, -1]
    logits = F.linear(F.rms_norm(x + update, gain.shape, gain, eps), weight)
    if targets is None:
        return logits, logits.argmax(-1)
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def torch_model(model, tokens, table, positions, caches=None, targets=None):
    update, angles = F.embedding(tokens, model.embedding), table[positions]
    x = torch.zeros_like(update, requires_grad=update.requires_grad)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        for i, layer in enumerate(model.layers):
            x, update = torch_layer(layer, x, update, angles, caches and caches[i], positions)
    return torch_head(x, update, model.norm, model.head, model.config.eps, targets)


def dense_caches(batch):
    """The same keys and values, each as [sequences, heads, length, d]."""
    return [
        [pool[batch.table].flatten(1, 2).transpose(1, 2).contiguous() for pool in pools]
        for pools in batch.cache
    ]


def decoding(model, sequences, keys):
    batch = generate.Batch(model, [[0] * (keys - 1)] * sequences, more=1)
    batch.cache.normal_()
    caches, tokens = dense_caches(batch), random_tokens(model.config, sequences)
    position, chosen = batch.lengths[:1].clone(), torch.empty_like(tokens)

    @torch.no_grad()
    def theirs():
        return torch_model(model, tokens[:, None], batch.rope_table, position, caches)[0]

    @torch.no_grad()
    def ours():
        logits = batch.decode(tokens)
        generate.sample(logits, 0, chosen)
        batch.lengths -= 1
        return logits

    return theirs, ours


def prefilling(model, length):
    tokens = random_tokens(model.config, 1, length)
    batch = generate.Batch(model, tokens.tolist(), more=0)
    caches, chosen = dense_caches(batch), tokens.new_empty(1)

    @torch.no_grad()
    def theirs():
        return torch_model(model, tokens, batch.rope_table, batch.positions, caches)[0]

    @torch.no_grad()
    def ours():
        logits = batch.prefill()
        generate.sample(logits, 0, chosen)
        return logits

    return theirs, ours


def training(model, sequences, length):
    tokens, config = random_tokens(model.config, sequences, length + 1), model.config
    table, positions = rope_table(config, length, "cuda"), torch.arange(length, device="cuda")
    # With a rate of 0, every step does all its work on the same weights.
    optimiser = torch.optim.AdamW(model.parameters(), 0.0, fused=True, capturable=True)

    def torch_loss(tokens):
        return torch_model(model, tokens[:, :-1], table, positions, targets=tokens[:, 1:])

    def step(loss_of):
        train.train_step(loss_of, optimiser, tokens)
        return model.layers[0].qkv.grad

    our_loss = train.loss_function(model, config, sequences, length, "cuda")
    return lambda: step(torch_loss), lambda: step(our_loss)


ROWS = {
    "1b-decode": (LLAMA_1B, decoding, 1, 1024),
    "8b-decode": (LLAMA_8B, decoding, 1, 1024),
    "8b-decode-32": (LLAMA_8B, decoding, 32, 1024),
    "8b-prefill": (LLAMA_8B, prefilling, 4096),
    "1b-train": (LLAMA_1B, training, 4, 2048),
}


def steps_of(row, **changes):
    """torch's step and nvdsl's. Each returns its logits, or the first layer's gradient."""
    config, build, *sizes = ROWS[row]
    return build(random_model(replace(config, **changes)), *sizes)


def first_run(step):
    """Its result, and the most memory that was in use."""
    torch.cuda.reset_peak_memory_stats()
    return step().float().cpu(), torch.cuda.max_memory_allocated()


def captured(steps):
    graphs, pool = [torch.cuda.CUDAGraph() for _ in steps], torch.cuda.graph_pool_handle()
    for graph, step in zip(graphs, steps, strict=True):
        with torch.cuda.graph(graph, pool):
            step()
    return graphs


def seconds(graph, repeats):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def compare(row):
    steps = steps_of(row)
    steps[1]()  # after which the optimiser has its state
    (expected, their_peak), (result, our_peak) = map(first_run, steps)
    difference = float((result - expected).norm() / expected.norm())
    if not difference < 0.1:
        raise AssertionError(f"{row}: nvdsl's result is {difference:.1%} from torch's")
    graphs = captured(steps)
    repeats = max(round(BURST_SECONDS / min(seconds(graph, 1) for graph in graphs)), 1)
    pairs = [[seconds(graph, repeats) for graph in graphs] for _ in range(PAIRS)]
    theirs, ours = (1e3 * statistics.median(times) for times in zip(*pairs, strict=True))
    print(
        f"{row}: torch {theirs:.3f} ms, nvdsl {ours:.3f} ms, "
        f"{statistics.median(a / b for a, b in pairs):.3f}x; peak memory "
        f"{their_peak / 2**30:.1f} and {our_peak / 2**30:.1f} GiB; {difference:.1%} apart",
        flush=True,
    )


def first_token():
    """From the start of a process. The weights of Llama 3.2 1B are made on the card, not read."""
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a warm"):
            start = time.time()
            output = subprocess.check_output(
                [sys.executable, __file__, "--stamp"], env=os.environ | {"NVDSL_CACHE_DIR": cache}
            )
            loaded, done = (float(stamp) - start for stamp in output.split())
            print(
                f"first token with {state} cache: {done:.1f} s, "
                f"of which imports and weights {loaded:.1f} s",
                flush=True,
            )


def stamp():
    model = random_model(LLAMA_1B)
    print(time.time())
    next(generate.generate(model, [list(range(32))], 64))
    print(time.time())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = [*ROWS, "first-token"]
    parser.add_argument("rows", nargs="*", default=names, help=f"any of {', '.join(names)}")
    parser.add_argument("--stamp", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := set(args.rows) - set(names):
        parser.error(f"there is no row {min(unknown)}")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    if args.stamp:
        return stamp()
    print(torch.cuda.get_device_name())
    for row in args.rows:
        if row in ROWS:
            compare(row)
        else:
            first_token()


if __name__ == "__main__":
    main()
