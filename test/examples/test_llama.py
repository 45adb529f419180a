"""examples/llama against transformers: a tiny random model, and real weights as a slow test."""

import importlib
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "llama"
WORDS = [f"w{i}" for i in range(48)]
TINY = {
    "vocab_size": len(WORDS),
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.fixture(scope="module")
def llama():
    names = ("fused", "model", "checkpoint", "generate", "train")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLE)
        yield SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    for name in names:
        del sys.modules[name]


@pytest.fixture
def place(device, monkeypatch):
    if device == "sim":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    return "cpu" if device == "sim" else "cuda"


def write_checkpoint(folder, config):
    """With random weights, and a token for each of `WORDS`."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, 1, 0.2)
    model.bfloat16().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = transformers.LlamaConfig(**TINY, rope_parameters=LLAMA3_ROPE)
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), config)


def reference(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def error(ours, exact):
    return float((ours.cpu().float() - exact).norm() / exact.norm())


def centred(logits):
    """Without their common shift, which changes no probability."""
    return logits.float() - logits.float().mean(-1, keepdim=True)


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(len(WORDS), (n,), generator=generator).tolist() for n in lengths]


@torch.no_grad()
def check_greedy_steps(llama, model, theirs, prompts, steps, tolerance=0.03):
    """Each step's logits match, with transformers' greedy tokens fed to both. Return ours."""
    batch = llama.generate.Batch(model, prompts, steps)
    logits, chosen = batch.prefill(), []
    for step in range(steps + 1):
        exact = torch.stack([theirs(torch.tensor([each])).logits[0, -1] for each in prompts])
        assert error(logits, exact) < tolerance, step
        assert error(centred(logits), centred(exact)) < 0.03, step
        chosen.append(logits.argmax(-1).tolist())
        tokens = exact.argmax(-1)
        prompts = [[*each, int(token)] for each, token in zip(prompts, tokens, strict=True)]
        if step < steps:
            logits = batch.decode(tokens.to(logits.device))
    return chosen


@pytest.mark.parametrize("lengths", [(63, 1, 5), (7,)], ids=["ragged", "alone"])
def test_logits_match_transformers(llama, folder, place, lengths, monkeypatch):
    monkeypatch.setattr(llama.model, "MANY_TOKENS", 64)
    model = llama.checkpoint.load(folder, place)
    check_greedy_steps(llama, model, reference(folder), random_prompts(*lengths), steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(9, 3), (9,)], ids=["ragged", "alone"])
def test_a_window_tied_weights_and_two_layers(llama, place, tmp_path, lengths):
    more = {"num_hidden_layers": 2, "sliding_window": 4, "tie_word_embeddings": True}
    rope = {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}
    config = transformers.MistralConfig(**TINY | more, head_dim=40, rope_parameters=rope)
    model = llama.checkpoint.load(write_checkpoint(tmp_path, config), place)
    check_greedy_steps(llama, model, reference(tmp_path), random_prompts(*lengths), steps=2)


def test_4_bits_match_transformers_on_the_rounded_weights(llama, folder, place):
    theirs = reference(folder)
    for name, weight in theirs.named_parameters():
        if "proj" in name:
            values, scales, zeros = llama.checkpoint.rounded(weight.detach())
            coarse = ((values - zeros[:, None]) * scales[:, None]).flatten(0, 1).T
            assert 0.02 < error(coarse, weight.detach()) < 0.1
            weight.data = coarse
    model = llama.checkpoint.load(folder, place, bits=4)
    check_greedy_steps(llama, model, theirs, random_prompts(4, 1, 2), steps=1)


def test_the_script_prints_each_greedy_answer(llama, folder, place, capsys):
    prompts, theirs = random_prompts(4, 1, 2), reference(folder)
    texts = [" ".join(WORDS[token] for token in each) for each in prompts]
    llama.generate.main([str(folder), *texts, "--tokens=3"])
    printed = capsys.readouterr()
    for prompt, line in zip(prompts, printed.out.splitlines(), strict=True):
        answer = [WORDS.index(word) for word in line.split()]
        logits = theirs(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        # bf16 may settle a near tie the other way.
        assert (logits[range(3), answer] > logits.amax(-1) - 0.15).all()
    assert bool(re.search(r"compiled (\d+) of \1 kernels", printed.err)) == (place == "cuda")


def test_text_streams_in_whole_characters_and_stops(llama):
    tokenizer = SimpleNamespace(decode=lambda tokens: bytes(tokens).decode(errors="replace"))
    steps = zip("é!\0xxx".encode(), b"abcde\0x", strict=True)
    pieces = llama.generate.stream(steps, tokenizer, stops={0})
    assert [next(pieces) for _ in range(3)] == ["", "é", "!"]
    assert "".join(pieces) == "\nabcde\n"
    assert len(list(steps)) == 1  # no step was taken after both had stopped


def test_argmax_takes_the_first_of_the_largest(llama, place):
    logits = torch.full((2, 20_000), -3.0, dtype=torch.bfloat16)
    logits[0, [16_390, 19_999]] = logits[1, [9_000, 16_385]] = -1
    llama.generate.sample(logits.to(place), 0, out := torch.zeros(2, dtype=int, device=place))
    assert out.tolist() == [16_390, 9_000]


def test_sampling_follows_the_softmax(llama, monkeypatch):
    monkeypatch.setattr(llama.fused, "argmax", lambda x, out: torch.argmax(x, -1, out=out))
    torch.manual_seed(0)
    logits, drawn = torch.tensor([0.0, 1, 2]), torch.zeros(20_000, dtype=int)
    llama.generate.sample(logits.bfloat16().expand(len(drawn), 3), 2, drawn)
    assert (drawn.bincount() / len(drawn) - (logits / 2).softmax(0)).abs().max() < 0.015


@pytest.mark.parametrize(
    ("changes", "words", "message"),
    [
        ({"model_type": "qwen2"}, 1, "model_type is 'qwen2'"),
        ({"attention_bias": True}, 1, "attention_bias is True"),
        ({"hidden_act": "gelu"}, 1, "hidden_act is 'gelu'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, 1, "rope_type is 'yarn'"),
        ({"rope_scaling": {"type": "dynamic"}}, 1, "rope_type is 'dynamic'"),
        ({"quantization_config": {"bits": 4}}, 1, "quantization_config is"),
        ({"head_dim": 100}, 1, "head_dim is 100"),
        ({"hidden_size": None}, 1, "no hidden_size"),
        ({"num_hidden_layers": 2}, 1, r"has its model\.layers\.1\."),
        ({"num_hidden_layers": 0}, 1, r"no place for model\.layers\.0\."),
        ({"intermediate_size": 64}, 1, r"down_proj.weight is .*\[64, 96\]; .*\[64, 64\]"),
        ({}, 0, "no tokens"),
        ({}, 255, "may reach 257 tokens; the model takes 256"),
    ],
)
def test_what_cannot_run_is_refused_by_name(llama, folder, tmp_path, changes, words, message):
    for path in folder.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    settings = json.loads((folder / "config.json").read_text()) | changes
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(SystemExit, match=f"cannot run {tmp_path}: .*{message}"):
        llama.generate.main([str(tmp_path), "w1 " * words, "--tokens=2"])


@pytest.mark.slow
def test_real_weights_match_transformers(llama, place):
    """It takes about ten minutes on the simulator."""
    try:
        folder = llama.checkpoint.find("HuggingFaceTB/SmolLM2-135M-Instruct")
    except llama.checkpoint.Refused as refusal:
        pytest.skip(str(refusal))
    theirs, model = reference(folder), llama.checkpoint.load(folder, place)
    prompt = llama.checkpoint.load_tokenizer(folder).encode("Once upon")
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=3, do_sample=False)
    # In this model, rounding to bf16 alone shifts all logits together by up to 6% of their size.
    chosen = check_greedy_steps(llama, model, theirs, [prompt], steps=2, tolerance=0.1)
    assert chosen == expected[:, len(prompt) :].T.tolist()


def torch_losses(llama, folder, text, steps, batch, length, lr):
    """Those of transformers' model in f32, on the data that train.py takes."""
    model, losses = reference(folder), []
    optimiser = torch.optim.AdamW(model.parameters(), lr)
    data = llama.train.batches(torch.tensor(text), batch, length)

    def loss_of(tokens):
        logits = model(tokens[:, :-1]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    for _ in range(steps):
        losses.append(float(llama.train.train_step(loss_of, optimiser, next(data))))
    return losses


def printed_losses(output):
    return [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", output)]


@pytest.fixture
def text(tmp_path):
    tokens = random_prompts(5)[0] * 8
    (tmp_path / "text").write_text(" ".join(WORDS[token] for token in tokens))
    return tokens


def test_gradients_match_transformers(llama, folder, place):
    model, theirs = llama.checkpoint.load(folder, place), reference(folder)
    for gates in (model.layers[0].gate_up, theirs.model.layers[0].mlp.gate_proj.weight):
        gates.data[:8] = 0  # the backward pass divides by a gate
    tokens = torch.tensor(random_prompts(9, 9))
    llama.train.loss_function(model, model.config, 2, 8, place)(tokens.to(place)).backward()
    theirs(tokens, labels=tokens).loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    gradients = llama.checkpoint.named_weights(model)
    for name, weight in theirs.named_parameters():
        assert error(gradients[name], weight.grad) < 0.04, name


def test_the_loss_follows_torch_and_the_result_loads(llama, folder, place, text, tmp_path, capsys):
    options = ["--steps=3", "--batch=2", "--length=8", "--lr=0.01", f"--save={tmp_path}/trained"]
    llama.train.main([str(folder), str(tmp_path / "text"), *options])
    losses = printed_losses(capsys.readouterr().out)
    expected = torch_losses(llama, folder, text, 4, 2, 8, 0.01)
    assert losses == pytest.approx(expected[:3], abs=0.05)
    assert losses[2] < losses[0] / 2
    tokens = torch.tensor([text[:9]])
    assert reference(tmp_path / "trained")(tokens, labels=tokens).loss < losses[2]


@pytest.mark.slow
def test_two_ranks_train_as_one_with_both_batches(llama, folder, place, text, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if place == "cpu" else {}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", EXAMPLE / "train.py"]
    command += [folder, tmp_path / "text", "--steps=2", "--batch=2", "--length=8", "--lr=0.01"]
    output = subprocess.check_output(command, env=environment, text=True, timeout=600)
    expected = torch_losses(llama, folder, text, 2, 4, 8, 0.01)
    assert printed_losses(output) == pytest.approx(expected, abs=0.05)
