"""PyTorch at its best on one of whelp's workloads. Prints one JSON object, with the keys of `whelp bench --json`.

A step is forward, backward, global-norm clipping and fused AdamW, with float32 master weights. f32 is true float32,
without TF32. The workload `optimizer` is unscaling, clipping and fused AdamW alone, on gpt2-124m's parameters. The time
is a median after warm-up.
"""

import argparse
import importlib
import json
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Workload:
    vocabulary: int
    context: int
    layers: int
    heads: int
    width: int
    dropout: float
    batch_size: int
    neurons: int = 0  # in each head of a BDH
    key_heads: int = 0  # of a Llama
    hidden: int = 0  # of a Llama
    soft_cap: float = 0.0  # of nanoGPT


# The peer gets a padded vocabulary too.
WORKLOADS = {
    "gpt2-tiny": Workload(vocabulary=65, context=64, layers=4, heads=4, width=128, dropout=0.0, batch_size=12),
    "gpt2-char": Workload(vocabulary=65, context=256, layers=6, heads=6, width=384, dropout=0.2, batch_size=64),
    "gpt2-124m": Workload(vocabulary=50304, context=1024, layers=12, heads=12, width=768, dropout=0.0, batch_size=32),
    "nanogpt": Workload(50304, context=1024, layers=12, heads=12, width=768, dropout=0.0, batch_size=32, soft_cap=30.0),
    "llama-tiny": Workload(
        65, context=64, layers=4, heads=4, width=128, dropout=0.0, batch_size=12, key_heads=4, hidden=384
    ),
    "smollm2-135m": Workload(
        49152, context=2048, layers=30, heads=9, width=576, dropout=0.0, batch_size=16, key_heads=3, hidden=1536
    ),
    "bdh-tiny": Workload(256, context=128, layers=4, heads=4, width=64, dropout=0.1, batch_size=8, neurons=512),
    "bdh-25m": Workload(256, context=512, layers=6, heads=4, width=256, dropout=0.1, batch_size=32, neurons=8192),
}


def initialize(model: nn.Module, sizes: Workload) -> None:
    """As GPT-2."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            residual = name.endswith(("out.weight", "down.weight"))
            nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * sizes.layers) if residual else 0.02)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


class Gpt2Block(nn.Module):
    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        width = sizes.width
        self.heads, self.dropout = sizes.heads, sizes.dropout
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        rate = self.dropout if self.training else 0.0
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        x = x + functional.dropout(self.out(mixed.transpose(1, 2).flatten(2)), rate)
        hidden = functional.gelu(self.up(self.norm2(x)), approximate="tanh")
        return x + functional.dropout(self.down(hidden), rate)


class Gpt2(nn.Module):
    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        self.tokens = nn.Embedding(sizes.vocabulary, sizes.width)
        self.positions = nn.Embedding(sizes.context, sizes.width)
        self.drop = nn.Dropout(sizes.dropout)
        self.blocks = nn.Sequential(*(Gpt2Block(sizes) for _ in range(sizes.layers)))
        self.norm = nn.LayerNorm(sizes.width)
        initialize(self, sizes)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.drop(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        logits = functional.linear(self.norm(self.blocks(x)), self.tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class NanoGptBlock(nn.Module):
    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        width, head_size = sizes.width, sizes.width // sizes.heads
        self.heads = sizes.heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width, bias=False), nn.LayerNorm(width, bias=False)
        self.q_norm, self.k_norm = nn.RMSNorm(head_size, eps=1e-5), nn.RMSNorm(head_size, eps=1e-5)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.ln_1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(self.q_norm(q), self.k_norm(k), v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        change: Tensor = self.down(functional.relu(self.up(self.ln_2(x))).square())
        return x + change


class NanoGpt(nn.Module):
    """The twin of examples/python/nanogpt.py, without dropout."""

    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        self.soft_cap = sizes.soft_cap
        self.wte, self.wpe = nn.Embedding(sizes.vocabulary, sizes.width), nn.Embedding(sizes.context, sizes.width)
        self.h = nn.Sequential(*(NanoGptBlock(sizes) for _ in range(sizes.layers)))
        self.ln_f = nn.LayerNorm(sizes.width, bias=False)
        initialize(self, sizes)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.wte(ids) + self.wpe.weight[: ids.shape[1]]
        logits = functional.linear(self.ln_f(self.h(x)), self.wte.weight)
        capped = self.soft_cap * torch.tanh(logits / self.soft_cap)
        return functional.cross_entropy(capped.flatten(0, 1), targets.flatten())


class Llama(nn.Module):
    """The model of transformers, which only this workload needs."""

    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        transformers = importlib.import_module("transformers")
        config = transformers.LlamaConfig(
            vocab_size=sizes.vocabulary,
            hidden_size=sizes.width,
            intermediate_size=sizes.hidden,
            num_hidden_layers=sizes.layers,
            num_attention_heads=sizes.heads,
            num_key_value_heads=sizes.key_heads,
            tie_word_embeddings=True,
            use_cache=False,
        )
        self.net = transformers.LlamaForCausalLM(config)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(self.net(input_ids=ids).logits.flatten(0, 1), targets.flatten())


def norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:])


class Bdh(nn.Module):
    """The Dragon Hatchling, whose layers share one set of weights."""

    cos: Tensor
    sin: Tensor

    def __init__(self, sizes: Workload) -> None:
        super().__init__()
        heads, width, neurons = sizes.heads, sizes.width, sizes.neurons

        def matrix(*shape: int) -> nn.Parameter:
            return nn.Parameter(0.02 * torch.randn(shape))

        self.layers = sizes.layers
        self.embed, self.lm_head = matrix(sizes.vocabulary, width), matrix(width, sizes.vocabulary)
        self.encoder, self.encoder_v = matrix(heads, width, neurons), matrix(heads, width, neurons)
        self.decoder = matrix(heads * neurons, width)
        self.drop = nn.Dropout(sizes.dropout)
        speeds = 65536.0 ** (-torch.arange(0, neurons, 2).double() / neurons)
        angles = torch.outer(torch.arange(sizes.context).double(), speeds)
        self.register_buffer("cos", angles.cos().float(), persistent=False)
        self.register_buffer("sin", angles.sin().float(), persistent=False)

    def rotate(self, x: Tensor) -> Tensor:
        even, odd = torch.unflatten(x, -1, (-1, 2)).unbind(-1)
        turned = (even * self.cos - odd * self.sin, odd * self.cos + even * self.sin)
        return torch.stack(turned, -1).flatten(-2).to(x.dtype)

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = norm(functional.embedding(ids, self.embed))[:, None]
        for _ in range(self.layers):
            fired = (x @ self.encoder).relu()
            keys = self.rotate(fired)
            recalled = norm((keys @ keys.mT).tril(-1) @ x)
            gated = self.drop(fired * (recalled @ self.encoder_v).relu())
            x = norm(x + norm((gated.transpose(1, 2).flatten(2) @ self.decoder)[:, None]))
        return functional.cross_entropy((x[:, 0] @ self.lm_head).flatten(0, 1), targets.flatten())


def make_step(sizes: Workload, batch_size: int, device: str, precision: str, mode: str) -> Callable[[], None]:
    model = (Bdh if sizes.neurons else Llama if sizes.hidden else NanoGpt if sizes.soft_cap else Gpt2)(sizes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=6e-4, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    forward = model if mode == "eager" else torch.compile(model, mode=mode)
    ids, targets = torch.randint(sizes.vocabulary, (2, batch_size, sizes.context), device=device)

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = forward(ids, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def make_optimizer_step(device: str) -> Callable[[], None]:
    parameters = list(Gpt2(WORKLOADS["gpt2-124m"]).to(device).parameters())
    gradients = [torch.randn_like(parameter) for parameter in parameters]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    optimizer = torch.optim.AdamW(parameters, fused=True)
    # The gradients are unscaled in place at every step, so any other scale would soon make them vanish.
    found_inf, inverse_scale = torch.zeros(1, device=device), torch.ones(1, device=device)

    def step() -> None:
        # This is the kernel of GradScaler.unscale_, without its Python.
        torch._amp_foreach_non_finite_check_and_unscale_(gradients, found_inf, inverse_scale)
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return step


def seconds_per_step(step: Callable[[], None], steps: int, device: str) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        step()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*WORKLOADS, "optimizer"])
    parser.add_argument("--mode", choices=("eager", "default", "reduce-overhead", "max-autotune"), default="default")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--precision", choices=("bf16", "f32"), default="bf16")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if args.threads:
        torch.set_num_threads(args.threads)

    if args.workload == "optimizer":
        step, tokens = make_optimizer_step(args.device), 0
    else:
        sizes = WORKLOADS[args.workload]
        batch_size = args.batch_size or sizes.batch_size
        step, tokens = make_step(sizes, batch_size, args.device, args.precision, args.mode), batch_size * sizes.context
    first_step = seconds_per_step(step, 1, args.device)
    seconds_per_step(step, 3, args.device)
    if args.device == "cuda":
        torch.cuda.reset_peak_memory_stats()

    # As in `whelp bench`: rounds of a quarter of a second, one to warm up and five that count.
    steps = min(max(int(0.25 / seconds_per_step(step, 2, args.device)), 1), 100)
    seconds = statistics.median([seconds_per_step(step, steps, args.device) for _ in range(6)][1:])
    # The other modes' graph pools escape PyTorch's counter.
    counts_memory = args.device == "cuda" and args.mode in ("eager", "default")
    figures = {
        "name": f"PyTorch {torch.__version__.partition('+')[0]}",
        "mode": "compiled" if args.mode == "default" else args.mode,
        "precision": "f32" if args.workload == "optimizer" else args.precision,
        "step_ms": 1e3 * seconds,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if counts_memory else None,
        "first_step_s": first_step,
    }
    print(json.dumps(figures | ({"tokens_per_s": tokens / seconds} if tokens else {})))


if __name__ == "__main__":
    main()
