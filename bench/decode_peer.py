"""Another engine on `whelp bench decode` or `prefill`. Prints one JSON object, with that command's keys.

A preset's weights are random, so nothing is downloaded. A step is a round's time over its new tokens, or its prompt's.
transformers decodes greedily on CUDA with a static cache, which it compiles. llama.cpp runs on the CPU under
llama-bench, which feeds it random tokens and so spends no time on sampling; it counts with or without flash attention,
whichever is faster.
"""

import argparse
import importlib
import json
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

PROMPT_TOKENS, NEW_TOKENS = 16, 256
PREFILL_TOKENS = 512
CONFIGS: dict[str, dict[str, Any]] = {
    "gpt2-124m": {"model_type": "gpt2"},
    "smollm2-135m": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "tie_word_embeddings": True,
    },
}


def random_model(name: str) -> Any:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**CONFIGS[name], bos_token_id=1, eos_token_id=1)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def figures(peer: str, mode: str, precision: str, rounds: list[float], tokens: int) -> dict[str, Any]:
    return {"name": peer, "mode": mode, "precision": precision, "step_ms": 1e3 * statistics.median(rounds) / tokens}


def time_transformers(args: argparse.Namespace) -> dict[str, Any]:
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    model = random_model(args.model).to(args.device, torch.bfloat16)
    prompt = torch.randint(1, model.config.vocab_size, (args.batch_size, PROMPT_TOKENS), device=args.device)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    def seconds() -> float:
        start = time.perf_counter()
        model.generate(prompt, **lengths, do_sample=False, pad_token_id=0, cache_implementation="static").cpu()
        return time.perf_counter() - start

    rounds = [seconds() for _ in range(7)][2:]  # two to compile and warm up
    return figures(f"transformers {transformers.__version__}", "static cache", "bf16", rounds, NEW_TOKENS)


def make_gguf(args: argparse.Namespace) -> Path:
    """Later calls with the same scratch folder find it there."""
    folder: Path = args.scratch / args.model
    gguf = folder.with_name(f"{args.model}-{args.format}.gguf")
    if not folder.exists():
        random_model(args.model).save_pretrained(folder)
        vocabulary = {chr(code): code for code in range(128)}
        tokenizer = {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if not gguf.exists():
        export = [args.whelp, "export", folder, "--format", "gguf", "--quant", args.format, "--out", gguf]
        subprocess.run(export, stdout=subprocess.DEVNULL, check=True)
    return gguf


def time_llama_cpp(args: argparse.Namespace) -> dict[str, Any]:
    if args.workload == "prefill":
        tokens, workload = PREFILL_TOKENS, ["-p", str(PREFILL_TOKENS), "-n", "0"]
    else:
        tokens, workload = NEW_TOKENS, ["-p", "0", "-n", "0", "-pg", f"{PROMPT_TOKENS},{NEW_TOKENS}"]
    gguf = make_gguf(args) if args.format else args.model
    settings = ["-t", str(args.threads), "-ngl", "0", "-dev", "none", "-fa", "0,1", "-r", "5"]
    command = [args.llama_bench, "-m", str(gguf), *workload, *settings, "-o", "json"]
    tests = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    best = min(tests, key=lambda test: statistics.median(test["samples_ns"]))
    mode = "flash attention" if best["flash_attn"] else ""
    rounds = [sample / 1e9 for sample in best["samples_ns"]]
    return figures("llama.cpp", mode, args.format or "the same file", rounds, tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"{', '.join(CONFIGS)}, or for llama.cpp a GGUF file")
    peers = parser.add_subparsers(required=True)
    transformers = peers.add_parser("transformers")
    transformers.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    transformers.add_argument("--batch-size", type=int, default=1)
    transformers.set_defaults(measure=time_transformers)
    llama_cpp = peers.add_parser("llama.cpp")
    llama_cpp.add_argument("--workload", choices=("decode", "prefill"), default="decode")
    llama_cpp.add_argument("--format", help="for a preset: the type of its file, such as f16 or q4_k_m")
    llama_cpp.add_argument("--threads", type=int, required=True)
    llama_cpp.add_argument("--whelp", type=Path, required=True, help="the program, which writes the GGUF file")
    llama_cpp.add_argument("--llama-bench", required=True)
    llama_cpp.add_argument("--scratch", type=Path, required=True, help="a folder for the model's files")
    llama_cpp.set_defaults(measure=time_llama_cpp)
    args = parser.parse_args()
    print(json.dumps(args.measure(args)))


if __name__ == "__main__":
    main()
