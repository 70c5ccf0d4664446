"""The model families, each as a tiny random model that transformers writes, and the means to compare whelp with it.

An entry in FAMILIES gets all the tests of test_families.py, and that against llama.cpp in test_gguf.py.
"""

import copy
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

DEVICE = os.environ.get("WHELP_TEST_DEVICE", "cpu")
DEVICES = [DEVICE] if DEVICE.startswith("cuda") else list(dict.fromkeys(["reference", "cpu", "webgpu", DEVICE]))
F32 = ("--device", DEVICE, "--precision", "f32")

SPECIAL = ["<s>", "</s>", "<|end|>"]
BOS, EOS, END = 256, 257, 258
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
# The vocabulary is larger than the tokenizer's, as Qwen's is. The row of a padding token would get no gradient.
COMMON = {"vocab_size": 270, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None}
COMMON |= {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}


@dataclass(frozen=True)
class Family:
    model_type: str
    # Of its config class in transformers, over COMMON.
    settings: dict
    # Whether llama.cpp runs it.
    gguf: bool = True

    def config(self, **changes):
        settings = copy.deepcopy(COMMON | self.settings | changes)
        if "hidden_size_per_layer_input" in settings:
            settings["vocab_size_per_layer_input"] = settings["vocab_size"]
        return transformers.AutoConfig.for_model(self.model_type, **settings)


LLAMA = {"intermediate_size": 40, "num_key_value_heads": 2, "max_position_embeddings": 131072}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
ODD_YARN = YARN | {"beta_fast": 2.0, "beta_slow": 0.25, "truncate": False, "mscale": 2.0, "mscale_all_dim": 0.5}
ODD_YARN |= {"original_max_position_embeddings": 16}
GRANITE = LLAMA | {"embedding_multiplier": 3.0, "attention_multiplier": 0.3, "residual_multiplier": 0.6}
GRANITE |= {"logits_scaling": 0.7}
MIXED = {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 7.0, 30.0]}
PHI4 = LLAMA | {"partial_rotary_factor": 0.75, "rope_scaling": LONGROPE, "original_max_position_embeddings": 2048}
PHI4 |= {"sliding_window": 262144, "tie_word_embeddings": True}
GEMMA3 = LLAMA | {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 5, "rope_local_base_freq": 100.0}
GEMMA3 |= {"num_hidden_layers": 3, "sliding_window_pattern": 2}
GEMMA3_SCALED = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_theta": 500.0}
GEMMA3_SCALED |= {"final_logit_softcapping": 3.0, "tie_word_embeddings": False}
GEMMA3_ODD = {"query_pre_attn_scalar": 7, "attention_bias": True, "num_key_value_heads": 1}
GEMMA3_ODD |= {"layer_types": ["full_attention", "sliding_attention", "sliding_attention"]}
GEMMA4 = LLAMA | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 3.0}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
PROPORTIONAL = {"rope_type": "proportional", "partial_rotary_factor": 0.7, "rope_theta": 50.0, "factor": 2.0}
GEMMA4_ROPES = {"full_attention": PROPORTIONAL, "sliding_attention": {"rope_type": "default", "rope_theta": 100.0}}
GEMMA4_LARGE = {"num_hidden_layers": 2, "layer_types": None, "rope_parameters": GEMMA4_ROPES}
GEMMA4_LARGE |= {"tie_word_embeddings": False}
GEMMA4_LARGE |= {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "final_logit_softcapping": None}
GEMMA4_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
LFM2 = LLAMA | {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 16, "block_ffn_dim_multiplier": 1.5}
LFM2_ODD = {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False, "tie_word_embeddings": False}
LFM2_ODD |= {"layer_types": ["full_attention", "conv", "conv"], "norm_eps": 0.01, "head_dim": 16}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
QWEN3_5 = LLAMA | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "rope_parameters": MROPE}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
QWEN3_5 |= {"linear_value_head_dim": 16, "tie_word_embeddings": True}
QWEN3_5_ODD = {"linear_num_value_heads": 2, "linear_key_head_dim": 6, "linear_conv_kernel_dim": 2}
QWEN3_5_ODD |= {"attention_bias": True, "tie_word_embeddings": False, "rope_parameters": MROPE | YARN}
QWEN3_5_ODD |= {"layer_types": ["full_attention", "linear_attention"]}
MINISTRAL3 = YARN | {"rope_theta": 100.0, "original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.4}
MINISTRAL3 |= {"mscale": 1.0, "mscale_all_dim": 1.0}
MOE = LLAMA | {"head_dim": 16, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MOE_ODD = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "num_experts_per_tok": 3}
MOE_ODD |= {"use_sliding_window": True, "sliding_window": 5, "attention_bias": True, "tie_word_embeddings": True}
GPT2 = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}

# A family has an entry under its model_type, and may have more for the switches of its config.
FAMILIES = {
    # With nothing rounded. test_bitnet.py has the forms that are.
    "bitnet": Family("bitnet", LLAMA | {"tie_word_embeddings": True}, gguf=False),
    "gemma3_text": Family("gemma3_text", GEMMA3),
    "gemma3_text-scaled": Family("gemma3_text", GEMMA3 | GEMMA3_SCALED),
    "gemma3_text-odd": Family("gemma3_text", GEMMA3 | GEMMA3_ODD, gguf=False),
    "gemma4_text": Family("gemma4_text", GEMMA4),
    "gemma4_text-large": Family("gemma4_text", GEMMA4 | GEMMA4_LARGE),
    "gpt2": Family("gpt2", GPT2),
    "gpt2-untied": Family("gpt2", GPT2 | {"tie_word_embeddings": False}),
    "granite": Family("granite", GRANITE | {"tie_word_embeddings": True}),
    "granite-biased": Family("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "lfm2": Family("lfm2", LFM2),
    "lfm2-odd": Family("lfm2", LFM2 | LFM2_ODD, gguf=False),
    "llama": Family("llama", LLAMA | {"tie_word_embeddings": True, "rope_theta": 500.0}),
    "llama-biased": Family("llama", LLAMA | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "llama-relu2": Family("llama", LLAMA | {"hidden_act": "relu2"}, gguf=False),
    "llama3": Family("llama", LLAMA | {"rope_theta": 50000.0, "rope_scaling": LLAMA3}),
    "llama-linear": Family("llama", LLAMA | {"rope_scaling": LINEAR}),
    "llama-yarn": Family("llama", LLAMA | {"rope_theta": 100.0, "rope_scaling": ODD_YARN}, gguf=False),
    "ministral": Family("ministral", LLAMA | MIXED, gguf=False),
    "ministral-wide": Family("ministral", LLAMA | MIXED | {"sliding_window": 131072}),
    "ministral3": Family("ministral3", LLAMA | {"head_dim": 16, "rope_parameters": MINISTRAL3}),
    "mistral": Family("mistral", LLAMA | {"sliding_window": 7}, gguf=False),
    "mistral-full": Family("mistral", LLAMA | {"sliding_window": None, "head_dim": 16}),
    "olmo2": Family("olmo2", LLAMA),
    "olmo2-biased": Family("olmo2", LLAMA | {"attention_bias": True, "head_dim": 16}, gguf=False),
    "phi3": Family("phi3", LLAMA | {"sliding_window": 7, "num_key_value_heads": 4}, gguf=False),
    "phi4-mini": Family("phi3", PHI4),
    "qwen2": Family("qwen2", LLAMA),
    "qwen2-yarn": Family("qwen2", LLAMA | {"rope_scaling": YARN | {"attention_factor": 1.5}}),
    "qwen3": Family("qwen3", LLAMA | {"head_dim": 16, "tie_word_embeddings": True}),
    "qwen3-yarn": Family("qwen3", LLAMA | {"head_dim": 16, "rope_scaling": YARN}),
    "qwen3_5_text": Family("qwen3_5_text", QWEN3_5),
    "qwen3_5_text-odd": Family("qwen3_5_text", QWEN3_5 | QWEN3_5_ODD, gguf=False),
    "qwen3_moe": Family("qwen3_moe", MOE | {"norm_topk_prob": True}),
    "qwen3_moe-odd": Family("qwen3_moe", MOE | MOE_ODD, gguf=False),
    "smollm3": Family("smollm3", LLAMA | {"num_hidden_layers": 4, "rope_theta": 500.0}),
    "smollm3-listed": Family("smollm3", LLAMA | {"no_rope_layers": [0, 1], "rope_scaling": YARN}, gguf=False),
}


def save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": TEMPLATE}))
    return tokenizer


def randomized(model):
    """With every bias and norm away from its start, and attention sharp enough that positions matter."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def with_layer_scalars(model):
    """Gemma 4's are buffers, which start at 1."""
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    return model


def new_model(kind, folder, dtype=torch.float32, **saving):
    torch.manual_seed(0)
    config = FAMILIES[kind].config()
    model = with_layer_scalars(randomized(transformers.AutoModelForCausalLM.from_config(config)))
    model.to(dtype).save_pretrained(folder, **saving)
    save_tokenizer(folder)
    return load(folder)


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(report.values()), report
    return model.eval()


def edit(path, **changes):
    """A setting of `...` is removed."""
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value is not ...}))


def some_ids(sequences=2, length=19):
    return torch.randint(259, (sequences, length + 1), generator=torch.Generator().manual_seed(1))


def probe(whelp, folder, ids, device=DEVICE, *mode, vocabulary=COMMON["vocab_size"]):
    """What tests/probe/main.cpp writes for one batch."""
    with tempfile.TemporaryDirectory() as scratch:
        batches, output = Path(scratch) / "ids", Path(scratch) / "results"
        save_file({"ids": ids[None].int()}, batches)
        command = [whelp.program.with_name("whelp_probe"), folder, batches, output, device, *mode]
        subprocess.run(command, check=True, timeout=600)
        results = {name: tensor.clone() for name, tensor in load_file(output).items() if not name.startswith("weight.")}
    return results | {"logits": results["logits"][:, :vocabulary]}


def logits_of(model, ids):
    return model(ids[:, :-1]).logits.flatten(0, 1)


def as_in_whelp(name, tensor, config):
    """peft names the experts' factors after its wrappers, and in its B the experts are the innermost dimension."""
    if ".experts." not in name or ".lora_" not in name:
        return name, tensor
    name = name.replace("experts.lora_", "experts.down_proj.lora_").replace("base_layer", "gate_up_proj")
    if "lora_A" in name:
        return name, tensor.unflatten(0, (config.num_experts, -1))
    return name, tensor.unflatten(1, (-1, config.num_experts)).movedim(2, 0)


def with_gradients(model, ids):
    logits = logits_of(model, ids)
    torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten()).backward()
    trained = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    plain = {name.removeprefix("base_model.model.").replace(".default", ""): grad for name, grad in trained.items()}
    named = (as_in_whelp(name, grad, model.config) for name, grad in plain.items())
    return {"logits": logits} | {f"gradient.{name}": grad for name, grad in named}


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    errors = {name: ((actual[name] - tensor).norm() / tensor.norm()).item() for name, tensor in expected.items()}
    print(f"relative error: {errors['logits']:.1e} in logits, at most {max(errors.values()):.1e} in any tensor")
    assert {name: error for name, error in errors.items() if not error <= 1e-4} == {}


def assert_same_logits(whelp, folder, model, ids=None, device=DEVICE):
    ids = some_ids() if ids is None else ids
    expected = logits_of(model, ids)
    actual = probe(whelp, folder, ids, device, "logits", vocabulary=expected.shape[1])["logits"]
    assert_close({"logits": actual}, {"logits": expected})


def generate(whelp, folder, prompt, *flags):
    return whelp.json("generate", folder, "--prompt", prompt, "--max-tokens", 12, "--temperature", 0, *flags, *F32)


def greedy(model, ids, ends=(EOS,)):
    unknown = list(range(END + 1, COMMON["vocab_size"]))
    options = {"do_sample": False, "eos_token_id": list(ends), "pad_token_id": EOS, "suppress_tokens": unknown}
    ids = torch.tensor([ids])
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, **options)[0, ids.shape[1] :]
