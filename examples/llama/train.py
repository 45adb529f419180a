"""Train a Llama-family checkpoint on a text file, on one GPU or under torchrun on several.

python examples/llama/train.py HuggingFaceTB/SmolLM2-135M-Instruct book.txt --save trained
"""

import argparse
import os
import sys
from pathlib import Path

import checkpoint
import torch
import torch.distributed as dist
from checkpoint import Refused
from model import rope_table

from nvdsl import kernels


class CrossEntropy(torch.autograd.Function):
    """`kernels.cross_entropy`, whose gradient replaces the logits: they are the largest tensor."""

    @staticmethod
    def forward(context, logits, targets):
        losses, stats = kernels.cross_entropy(logits, targets, return_stats=True)
        context.save_for_backward(logits, targets, stats)
        return losses

    @staticmethod
    def backward(context, grad):
        logits, targets, stats = context.saved_tensors
        return kernels.cross_entropy_backward(grad, logits, targets, stats, out=logits), None


def loss_function(model, config, batch, length, device):
    """A function from tokens [batch, length + 1] to the mean loss of predicting each next one."""
    angles = rope_table(config, length, device).repeat(batch, 1, 1)
    starts = torch.arange(batch + 1, device=device) * length

    def attend(_, q, k, v):
        return kernels.varlen_attention(q, k, v, starts, starts, causal=True, window=config.window)

    def loss(tokens):
        logits = model(tokens[:, :-1].flatten(), angles, attend)
        return CrossEntropy.apply(logits, tokens[:, 1:].flatten()).mean()

    return loss


def train_step(loss_of, optimiser, tokens):
    optimiser.zero_grad()
    loss = loss_of(tokens)
    loss.backward()
    optimiser.step()
    return loss.detach()


def batches(text, count, length):
    """Random stretches of `text`, the same in every process."""
    generator = torch.Generator().manual_seed(0)
    while True:
        starts = torch.randint(len(text) - length, (count, 1), generator=generator)
        yield text[starts + torch.arange(length + 1)]


def train(args, device, rank, ranks):
    folder = checkpoint.find(args.model)
    model = checkpoint.load(folder, device)
    text = torch.tensor(checkpoint.load_tokenizer(folder).encode(args.text.read_text()))
    if len(text) <= args.length:
        raise Refused(f"{args.text} has {len(text)} tokens; it needs more than {args.length}")

    shared = torch.nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    loss_of = loss_function(shared, model.config, args.batch, args.length, device)
    optimiser = torch.optim.AdamW(model.parameters(), args.lr, fused=True)
    data = batches(text, ranks * args.batch, args.length)
    for step in range(1, args.steps + 1):
        loss = train_step(loss_of, optimiser, next(data).chunk(ranks)[rank].to(device))
        if ranks > 1:
            dist.all_reduce(loss)
        if rank == 0:
            print(f"step {step}: loss {loss.item() / ranks:.4f}", flush=True)
    if args.save and rank == 0:
        checkpoint.save(model, folder, args.save)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=4, help="sequences for each rank")
    parser.add_argument("--length", type=int, default=512, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--save", type=Path, help="a new folder for the trained checkpoint")
    args = parser.parse_args(argv)
    if min(args.steps, args.batch, args.length) < 1:
        parser.error("--steps, --batch and --length must be at least 1")
    if not args.text.is_file():
        parser.error(f"{args.text} is no file")
    if args.save and args.save.exists():
        parser.error(f"{args.save} exists already")

    cards, device = torch.cuda.device_count(), torch.device("cpu")
    if cards:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % cards)
        torch.cuda.set_device(device)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if ranks > 1:  # NCCL needs a card for each rank
        dist.init_process_group("nccl" if cards >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    try:
        train(args, device, rank, ranks)
    except Refused as error:
        sys.exit(f"cannot train {args.model}: {error}")
    finally:
        if ranks > 1:
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
