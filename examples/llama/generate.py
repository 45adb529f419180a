"""Continue a batch of prompts with a Llama-family checkpoint, from the hub or a folder.

python examples/llama/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
"""

import argparse
import sys

import checkpoint
import fused
import torch
from checkpoint import Refused
from model import rope_table

import nvdsl as nv
from nvdsl import kernels

PAGE = 64  # tokens


class Batch:
    """Sequences of different lengths, with a paged cache that has room for `more` tokens each."""

    def __init__(self, model, prompts, more):
        config, device = model.config, model.embedding.device
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        tokens = torch.tensor([token for prompt in prompts for token in prompt])
        if lengths.min() == 0:
            raise Refused("a prompt has no tokens")
        if (longest := int(lengths.max()) + more) > config.longest:
            raise Refused(
                f"a sequence may reach {longest} tokens; the model takes {config.longest}"
            )
        if tokens.max() >= config.vocabulary:
            raise Refused(f"a prompt has token {tokens.max()}; the model has {config.vocabulary}")

        counts = (lengths + more + PAGE - 1) // PAGE
        pages = torch.arange(counts.sum()).split(counts.tolist())
        table = torch.nn.utils.rnn.pad_sequence(pages, batch_first=True)
        positions = torch.cat([torch.arange(length) for length in lengths])
        owners = torch.repeat_interleave(lengths)
        slots = table[owners, positions // PAGE] * PAGE + positions % PAGE
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])

        self.model, self.rope_table = model, rope_table(config, longest, device)
        self.tokens, self.positions, self.slots, self.starts, self.table, self.lengths = (
            each.to(device) for each in (tokens, positions, slots, starts, table, lengths)
        )
        shape = config.layers, 2, int(counts.sum()), PAGE, config.kv_heads, config.head_dim
        self.cache = model.embedding.new_empty(shape)

    def prefill(self):
        """Run the prompts, packed end to end. Return the logits of each one's last token."""

        def attend(layer, q, k, v):
            fused.store(k, v, self.slots, *self.cache[layer].flatten(1, 2))
            starts, window = self.starts, self.model.config.window
            return kernels.varlen_attention(q, k, v, starts, starts, causal=True, window=window)

        angles = self.rope_table[self.positions]
        return self.model(self.tokens, angles, attend, wanted=self.starts[1:] - 1)

    def decode(self, tokens):
        """Append a token to each sequence, and return the logits. The host reads nothing."""

        def attend(layer, q, k, v):
            return kernels.paged_attention(
                *(q[:, None], *self.cache[layer], self.table, self.lengths),
                window=self.model.config.window,
                k_new=k[:, None],
                v_new=v[:, None],
            )

        angles = self.rope_table[self.lengths]
        self.lengths += 1
        return self.model(tokens, angles, attend)


def sample(logits, temperature, out):
    if temperature > 0:  # the largest with Gumbel noise is a draw from the softmax
        noise = torch.empty_like(logits, dtype=torch.float32).exponential_().log()
        logits = logits.float() / temperature - noise
    fused.argmax(logits, out)


@torch.no_grad()
def generate(model, prompts, count, temperature=0.0):
    """Yield `count` times the next token of each prompt."""
    batch = Batch(model, prompts, count)
    tokens = torch.zeros_like(batch.lengths)

    def prefill():
        sample(batch.prefill(), temperature, tokens)

    def decode():
        sample(batch.decode(tokens), temperature, tokens)

    if tokens.is_cuda:
        nv.precompile(lambda phase: phase(), [prefill, decode])
        batch.lengths -= 1  # that ran torch's part of `decode`
    prefill()
    yield tokens.tolist()

    step = decode
    if tokens.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            decode()
        step = graph.replay
    for _ in range(count - 1):
        step()
        yield tokens.tolist()


def stream(steps, tokenizer, stops):
    """Yield the answers in pieces, one answer after the other, each as soon as it is known."""
    steps, history = iter(steps), []

    def tokens_of(sequence):
        yield from [step[sequence] for step in history]
        for step in steps:
            history.append(step)
            yield step[sequence]

    history.append(next(steps))
    for sequence in range(len(history[0])):
        answer, shown = [], 0
        for token in tokens_of(sequence):
            if token in stops:
                break
            answer.append(token)
            text = tokenizer.decode(answer).rstrip("\ufffd")  # the start of a longer character
            yield text[shown:]
            shown = max(shown, len(text))
        yield tokenizer.decode(answer)[shown:] + "\n"


def encode(tokenizer, prompt, raw):
    if raw or not tokenizer.chat_template:
        return tokenizer.encode(prompt)
    chat = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--tokens", type=int, default=256, help="the most to add to a prompt")
    parser.add_argument("--temperature", type=float, default=0, help="0 takes the likeliest")
    parser.add_argument("--bits", type=int, choices=(16, 4), default=16, help="of each weight")
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
    args = parser.parse_args(argv)
    if args.tokens < 1 or not args.temperature >= 0:
        parser.error("--tokens must be at least 1, and --temperature at least 0")

    try:
        folder = checkpoint.find(args.model)
        model = checkpoint.load(folder, "cuda" if torch.cuda.is_available() else "cpu", args.bits)
        tokenizer = checkpoint.load_tokenizer(folder)
        prompts = [encode(tokenizer, prompt, args.raw) for prompt in args.prompts]
        steps = generate(model, prompts, args.tokens, args.temperature)
        for piece in stream(steps, tokenizer, checkpoint.stop_tokens(folder)):
            print(piece, end="", flush=True)
    except Refused as error:
        sys.exit(f"cannot run {args.model}: {error}")


if __name__ == "__main__":
    main()
