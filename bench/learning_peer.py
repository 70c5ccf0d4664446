"""PyTorch on the recipe of gpt2-char, until a validation reaches a target. Prints one JSON object.

The first 90% of the text trains, and the rest is scored in consecutive windows. Nothing is saved.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch_peer import WORKLOADS, Gpt2

SIZES = WORKLOADS["gpt2-char"]
STEPS, WARMUP, VALIDATE_EVERY = 5000, 100, 100
PEAK_RATE, LAST_RATE = 1e-3, 1e-4


def rate_at(step: int) -> float:
    if step < WARMUP:
        return PEAK_RATE * (step + 1) / WARMUP
    return LAST_RATE + (PEAK_RATE - LAST_RATE) * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


@torch.no_grad()
def validation_loss(model: nn.Module, windows: Tensor) -> float:
    model.eval()
    with torch.autocast("cuda", torch.bfloat16):
        loss = float(model(windows[:, :-1], windows[:, 1:]))
    model.train()
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--target", type=float, required=True)
    parser.add_argument("--mode", choices=("eager", "default", "reduce-overhead"), default="eager")
    args = parser.parse_args()

    torch.manual_seed(1)
    letters = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8)
    ids = torch.unique(letters.cuda(), return_inverse=True)[1]
    cut = len(ids) * 9 // 10
    training = ids[:cut].unfold(0, SIZES.context + 1, 1)
    held_out = ids[cut:].unfold(0, SIZES.context + 1, SIZES.context)
    model = Gpt2(SIZES).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.99), weight_decay=0.1, fused=True)
    forward = model if args.mode == "eager" else torch.compile(model, mode=args.mode)

    best, steps = math.inf, 0
    while best > args.target and steps < STEPS:
        optimizer.param_groups[0]["lr"] = rate_at(steps)
        batch = training[torch.randint(len(training), (SIZES.batch_size,), device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = forward(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
        if steps % VALIDATE_EVERY == 0:
            best = min(best, validation_loss(model, held_out))
    print(json.dumps({"steps": steps, "best_val_loss": best}))


if __name__ == "__main__":
    main()
