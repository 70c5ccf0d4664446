"""transformers and peft on `whelp bench finetune`'s workload. Prints one JSON object, with that command's keys.

A step is forward, backward, clipping and fused AdamW on f32 weights. The rows are of equal length, so the peer pays
nothing for padding or packing. The first 30% of a row has no labels.

`compiled` compiles each block and the loss, and runs the output head on the answers alone. `liger` and `unsloth` need
those packages, and `unsloth` needs a model's whole folder. The others make random weights. Qwen3.5
needs flash-linear-attention, and experts run on PyTorch's grouped matmul.
"""

import argparse
import importlib
import importlib.util
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROW_LENGTH, PROMPT_LENGTH = 512, 153
MATRICES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
CONFIG_KEYS = (
    *("model_type", "vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "tie_word_embeddings"),
)
SHAPES = {
    "smollm2-135m": ("llama", 49152, 30, 576, 1536, 9, 3, 64, True),
    "qwen3-0.6b": ("qwen3", 151936, 28, 1024, 3072, 16, 8, 128, True),
    "llama3.2-1b": ("llama", 128256, 16, 2048, 8192, 32, 8, 64, True),
    "qwen3-4b": ("qwen3", 151936, 36, 2560, 9728, 32, 8, 128, True),
    "qwen3-8b": ("qwen3", 151936, 36, 4096, 12288, 32, 8, 128, False),
    "gemma3-1b": ("gemma3_text", 262144, 26, 1152, 6912, 4, 1, 256, True),
    "qwen3.5-0.8b": ("qwen3_5_text", 248320, 24, 1024, 3584, 8, 2, 256, True),
    "qwen3-moe-7b": ("qwen3_moe", 151936, 11, 2048, 6144, 32, 4, 128, False),
}
MORE_KEYS: dict[str, dict[str, Any]] = {
    "gemma3-1b": {"sliding_window": 512},
    "qwen3.5-0.8b": {"linear_num_value_heads": 16},
    "qwen3-moe-7b": {"norm_topk_prob": True},
}


def config_of(shape: str) -> dict[str, Any]:
    if shape in SHAPES:
        return dict(zip(CONFIG_KEYS, SHAPES[shape], strict=True)) | MORE_KEYS.get(shape, {})
    path = Path(shape)
    return dict(json.loads((path / "config.json" if path.is_dir() else path).read_bytes()))


def lora_targets(model: Any, args: argparse.Namespace) -> dict[str, Any]:
    if args.lora_modules:
        return {"target_modules": args.lora_modules.split(",")}
    if getattr(model.config, "num_experts", None):
        return {"target_modules": MATRICES[:4], "target_parameters": EXPERTS}
    return {"target_modules": "all-linear"}


def shifted_convolution(x: Any, weight: Any, *_: Any, **__: Any) -> Any:
    """Qwen3.5's convolution and SiLU as a sum of shifted rows. That compiles to one pass, and conv1d to several."""
    functional = importlib.import_module("torch").nn.functional
    taps, length = weight.shape[-1], x.shape[-1]
    rows = functional.pad(x.transpose(1, 2), (0, 0, taps - 1, 0))
    return functional.silu(sum(rows[:, tap : tap + length] * weight[:, tap] for tap in range(taps))).transpose(1, 2)


def use_fast_delta_net(modeling: Any) -> None:
    """While it is compiled, transformers would take its own slow delta rule, even with flash-linear-attention there."""
    rule = importlib.import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule
    modeling.torch_chunk_gated_delta_rule = lambda *qkv, g, beta, **_: rule(
        *qkv, g=g, beta=beta, use_qk_l2norm_in_kernel=True
    )
    if not importlib.util.find_spec("causal_conv1d"):
        modeling.causal_conv1d_fn = shifted_convolution


def unsloth_model(args: argparse.Namespace) -> Any:
    loader = importlib.import_module("unsloth").FastLanguageModel  # It patches the others, so it comes first.
    options = {"use_gradient_checkpointing": "unsloth" if args.recompute else False}
    dtype = importlib.import_module("torch").bfloat16
    model, _ = loader.from_pretrained(args.shape, max_seq_length=ROW_LENGTH, dtype=dtype, load_in_4bit=False, **options)
    targets = args.lora_modules.split(",") if args.lora_modules else MATRICES
    return loader.get_peft_model(model, r=args.lora, lora_alpha=2 * args.lora, target_modules=targets, **options)


def random_model(args: argparse.Namespace) -> Any:
    torch, transformers, peft = map(importlib.import_module, ("torch", "transformers", "peft"))
    loader = transformers.AutoModelForCausalLM
    if args.mode == "liger":
        loader = importlib.import_module("liger_kernel.transformers").AutoLigerKernelForCausalLM
    dtype = torch.bfloat16 if args.lora and args.precision == "bf16" else torch.float32
    with torch.device(args.device):
        model = loader.from_config(transformers.AutoConfig.for_model(**config_of(args.shape)), dtype=dtype)
        if getattr(model.config, "num_experts", None):  # As in whelp, so that tokens spread evenly over the experts.
            torch.nn.init.normal_(model.get_input_embeddings().weight, std=8)
        if args.recompute:
            model.gradient_checkpointing_enable()
        if not args.lora:
            return model
        config = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, **lora_targets(model, args))
        return peft.get_peft_model(model, config)


def make_loss(model: Any, args: argparse.Namespace) -> Callable[[Any], Any]:
    torch = importlib.import_module("torch")
    if args.mode != "compiled":
        is_prompt = torch.arange(ROW_LENGTH, device=args.device) < PROMPT_LENGTH
        return lambda ids: model(input_ids=ids, labels=ids.masked_fill(is_prompt, -100), use_cache=False).loss

    base = model.get_base_model() if args.lora else model
    if base.config.model_type == "qwen3_5_text":
        use_fast_delta_net(importlib.import_module(type(base).__module__))
    for layer in base.model.layers:
        layer.compile()

    def answer_loss(hidden: Any, ids: Any) -> Any:
        logits = base.lm_head(hidden[:, PROMPT_LENGTH - 1 : -1])
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids[:, PROMPT_LENGTH:].flatten())

    compiled = torch.compile(answer_loss)
    return lambda ids: compiled(base.model(input_ids=ids, use_cache=False).last_hidden_state, ids)


def measure(args: argparse.Namespace) -> dict[str, Any]:
    model = (unsloth_model if args.mode == "unsloth" else random_model)(args).train()
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    if args.threads:
        torch.set_num_threads(args.threads)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    loss_of = make_loss(model, args)
    rows = torch.randint(model.config.vocab_size, (args.tokens // ROW_LENGTH, ROW_LENGTH), device=args.device)
    micro_batches = [ids.clone() for ids in rows.chunk(args.grad_accum)]
    on_gpu = args.device == "cuda"

    def timed_step() -> float:
        start = time.perf_counter()
        for ids in micro_batches:
            with torch.autocast(args.device, torch.bfloat16, enabled=args.precision == "bf16"):
                loss = loss_of(ids) / len(micro_batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first_step = timed_step()
    timed_step()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = statistics.median(timed_step() for _ in range(5))
    return {
        "name": f"transformers {transformers.__version__}{' with peft' if args.lora else ''}",
        "mode": args.mode,
        "precision": args.precision,
        "step_ms": 1e3 * seconds,
        "tokens_per_s": rows.numel() / seconds,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
        "first_step_s": first_step,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", help=f"{', '.join(SHAPES)}, a config.json, or a model's folder")
    parser.add_argument("--mode", choices=("eager", "compiled", "liger", "unsloth"), default="compiled")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--precision", choices=("bf16", "f32"), default="bf16")
    parser.add_argument("--lora", type=int, default=0)
    parser.add_argument("--lora-modules", help="as in q_proj,v_proj; by default all the matrices of the layers")
    parser.add_argument("--tokens", type=int, default=16384, help="in a step")
    parser.add_argument("--grad-accum", type=int, default=1, help="the micro-batches that share those tokens")
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    if args.mode == "unsloth" and not (args.lora and Path(args.shape).is_dir()):
        parser.error("unsloth needs --lora, and a folder with a model's weights and tokenizer")
    print(json.dumps(measure(args)))


if __name__ == "__main__":
    main()
