"""Compares whelp.torch.AdamW with clip_grad_norm_ and torch.optim.AdamW(fused=True), on the same gradients of GPT-2.

A step is timed from an idle device until it is idle again, so Python's share counts. The exit status is 1 if the
weights differ by more than 1e-5.
"""

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
import whelp.torch

SIZES: dict[str, dict[str, Any]] = {
    "124m": {},
    "small": {"n_layer": 12, "n_head": 2, "n_embd": 32, "vocab_size": 512, "bos_token_id": 0, "eos_token_id": 0},
}
TOLERANCE = 1e-5
MAX_NORM = 1.0
WARM_UP = 8


def groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]


def timed(step: Callable[[], object], device: torch.device) -> tuple[float, float]:
    """The milliseconds until the call returns, and until the device is done."""
    wait = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    wait(device)
    start = time.perf_counter()
    step()
    returned = time.perf_counter()
    wait(device)
    return 1e3 * (returned - start), 1e3 * (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--size", choices=SIZES, default="124m")
    parser.add_argument("--steps", type=int, default=30, help=f"timed ones, after {WARM_UP} that are only compared")
    args = parser.parse_args()
    device: torch.device = args.device

    torch.manual_seed(0)
    config = transformers.GPT2Config(**SIZES[args.size])
    model: torch.nn.Module = transformers.AutoModelForCausalLM.from_config(config).to(device)  # type: ignore[no-untyped-call]
    twin = copy.deepcopy(model)
    weights, twin_weights = list(model.parameters()), list(twin.parameters())
    ours = whelp.torch.AdamW(groups(model), lr=6e-4, betas=(0.9, 0.95), max_norm=MAX_NORM)
    theirs = torch.optim.AdamW(groups(twin), lr=6e-4, betas=(0.9, 0.95), fused=True)
    schedules = [
        torch.optim.lr_scheduler.CosineAnnealingLR(each, 2 * (WARM_UP + args.steps)) for each in (ours, theirs)
    ]

    def their_step() -> None:
        torch.nn.utils.clip_grad_norm_(twin_weights, MAX_NORM)
        theirs.step()

    times: dict[str, list[tuple[float, float]]] = {"whelp": [], "torch": []}
    difference, clipped = 0.0, 0
    for _ in range(WARM_UP + args.steps):
        tokens = torch.randint(config.vocab_size, (4, 256 if args.size == "124m" else 16), device=device)
        model(input_ids=tokens, labels=tokens).loss.backward()
        for weight, twin_weight in zip(weights, twin_weights, strict=True):
            twin_weight.grad = copy.deepcopy(weight.grad)
        times["whelp"].append(timed(ours.step, device))
        times["torch"].append(timed(their_step, device))
        clipped += ours.last_check is not None and ours.last_check.norm.item() > MAX_NORM
        gaps = torch.stack([(a.detach() - b.detach()).abs().max() for a, b in zip(weights, twin_weights, strict=True)])
        difference = max(difference, gaps.nan_to_num(torch.inf).max().item())
        for schedule in schedules:
            schedule.step()
            schedule.optimizer.zero_grad()

    chip = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"{sum(p.numel() for p in weights):,} weights in {len(weights)} tensors, {chip}, PyTorch {torch.__version__}")
    print(f"largest difference in {WARM_UP + args.steps} steps, of which {clipped} were clipped: {difference:.2e}")
    for name, steps in times.items():
        host, whole = zip(*steps[WARM_UP:], strict=True)
        print(
            f"{name}: median step {statistics.median(whole):.3f} ms, mean {statistics.mean(whole):.3f}, "
            f"slowest {max(whole):.3f}; the call returns after {statistics.median(host):.3f} ms"
        )
    return int(difference > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
