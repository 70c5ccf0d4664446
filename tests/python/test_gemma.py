"""What Gemma 3 needs beyond the tests that every family gets. Nothing is downloaded."""

import json

import peft
import pytest
import torch
import transformers
import tuning
from chat_formats import GEMMA
from conftest import Run
from families import (
    DEVICES,
    END,
    F32,
    FAMILIES,
    assert_same_logits,
    edit,
    load,
    new_model,
    randomized,
    save_tokenizer,
    some_ids,
)
from safetensors.torch import load_file, save_file
from test_gguf import Exported, learned, llama_cpp, text_of
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

IMAGE = "<image_soft_token>"
ANSWERS = {"Who are you?": "A wolf.", "Indent it.": "if x:\n    run"}


def save_published(folder):
    """In the form of the published files, whose tokenizer has one token more than the model."""
    words, merges = learned(pre_tokenizers.Metaspace(prepend_scheme="never"), vocab_size=150)
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
    runs = ["▁▁", "▁▁▁▁"]
    tokens = dict.fromkeys([*special, *runs, *(f"<0x{byte:02X}>" for byte in range(256)), *words])
    merges = [("▁", "▁"), ("▁▁", "▁▁"), *merges]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in runs])
    tokenizer.add_special_tokens([*special, IMAGE])

    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    config = FAMILIES["gemma3_text"].config(vocab_size=len(tokens), max_position_embeddings=256, **ids)
    randomized(transformers.Gemma3ForCausalLM(config)).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "extra_special_tokens": {"image_token": IMAGE}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": GEMMA}))
    return tokenizer


def test_the_tokenizer_gives_the_same_ids_in_tokenizers_and_llama_cpp(whelp, tmp_path):
    tokenizer = save_published(tmp_path)
    text = text_of("unseen", 300) + "      🐕 Führer\r\n<start_of_turn>model\n a<end_of_turn> "
    Exported(whelp, tmp_path, tmp_path).check_tokens(text)
    assert whelp.json("tokenize", tmp_path, tmp_path / "text.txt")["ids"] == tokenizer.encode(text).ids
    (tmp_path / "text.txt").write_text(IMAGE)
    assert tokenizer.decode(whelp.json("tokenize", tmp_path, tmp_path / "text.txt")["ids"]) == IMAGE


def test_a_tuned_model_ends_its_turn_in_whelp_and_llama_cpp(whelp, tmp_path):
    tokenizer = save_published(tmp_path / "base")
    chats = tuning.write_chats(tmp_path / "chats.jsonl", ANSWERS)
    settings = {"model": tmp_path / "base", "steps": 100, "lr": 0.01, "warmup": 0, "batch_size": 2, "context": 96}
    run = Run(chats, tmp_path / "run", tuning.UNSET | settings)
    whelp(*run.args(precision="f32"))
    assert Tokenizer.from_file(str(run.out / "tokenizer.json")).get_vocab() == tokenizer.get_vocab()
    file = Exported(whelp, run.out, tmp_path).file()
    for question, answer in ANSWERS.items():
        result = whelp.json("generate", run.out, "--chat", "--prompt", question, "--temperature", 0, *F32)
        assert result["ids"] == tokenizer.encode(answer + "<end_of_turn>", add_special_tokens=False).ids
        assert result["text"] == answer
        prompt = f"<start_of_turn>user\n{question}<end_of_turn>\n<start_of_turn>model\n"
        assert llama_cpp("llama-simple", "-m", file, "-n", 40, prompt).decode() == f"<bos>{prompt}{answer}\n"


def test_an_adapter_is_the_same_under_gradient_checkpointing_and_in_peft(whelp, tmp_path):
    base, chats = tmp_path / "base", tuning.write_chats(tmp_path / "chats.jsonl")
    save_published(base)
    settings = {"model": base, "lora": 4, "steps": 2, "lr": 0.02, "warmup": 0, "context": 256, "precision": "f32"}
    runs = [Run(chats, tmp_path / name, tuning.UNSET | settings) for name in ("kept", "recomputed")]
    whelp(*runs[0].args())
    whelp(*runs[1].args(recompute=True))
    torch.testing.assert_close(*(load_file(run.out / "adapter_model.safetensors") for run in runs))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    # The line end after the last answer is not a label.
    ending = r"'<end_of_turn>' ~ ('' if m.role == 'assistant' else '\n')"
    tokenizer.chat_template = GEMMA.replace(r"'<end_of_turn>\n'", ending)
    expected = tuning.loss_on_answers(peft.PeftModel.from_pretrained(load(base), runs[1].out), tokenizer)
    assert whelp.json("eval", runs[1].out, chats, *F32)["loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_the_older_keys_are_read(whelp, tmp_path):
    model = new_model("gemma3_text-scaled", tmp_path)
    older = {"rope_theta": 500, "rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit(tmp_path / "config.json", rope_parameters=..., layer_types=..., sliding_window_pattern=2, **older)
    assert_same_logits(whelp, tmp_path, model, some_ids(1, 300))


def test_norms_start_at_a_gain_of_one_and_are_stored_without_it(whelp, new_run):
    run = new_run(architecture="gemma3_text", steps=1, lr=1e-3, precision="f32")
    whelp(*run.args())
    norms = torch.cat([weight for name, weight in load(run.out).state_dict().items() if "norm" in name])
    assert 0 < norms.abs().max() < 0.01


@pytest.mark.parametrize("command", ["generate", "eval", "train"])
def test_f16_is_refused(whelp, verse, tmp_path, command):
    model, out = tmp_path / "model", tmp_path / "run"
    new_model("gemma3_text", model)
    arguments = {"generate": [model], "eval": [model, verse], "train": [verse, "--model", model, "--out", out]}
    message = whelp.refusal(command, *arguments[command], "--device", "reference", "--precision", "f16")
    assert "Gemma 3 overflow in f16: use --precision f32" in message
    assert not out.exists()


def change_weights(folder, names, change):
    weights = load_file(folder / "model.safetensors")
    save_file({name: change(w) if names in name else w for name, w in weights.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("device", DEVICES)
def test_a_residual_stream_beyond_the_range_of_f16_is_right_by_default(whelp, tmp_path, device):
    new_model("gemma3_text", tmp_path)
    change_weights(tmp_path, "post_feedforward_layernorm", lambda weight: 1e5 * (1 + weight))
    model, ids = load(tmp_path), torch.tensor([save_tokenizer(tmp_path).encode("Once").ids])
    expected = model(ids, output_hidden_states=True)
    assert expected.hidden_states[1].abs().max() > 1e5
    flags = ["--prompt", "Once", "--max-tokens", 1, "--temperature", 0, "--device", device]
    (token,) = whelp.json("generate", tmp_path, *flags)["ids"]
    logits = expected.logits[0, -1, : END + 1]
    assert logits[token] > logits.max() - 0.1


@pytest.mark.parametrize("device", DEVICES)
def test_logits_that_are_not_numbers_are_an_error_and_never_a_token(whelp, tmp_path, device):
    new_model("gemma3_text-scaled", tmp_path)
    change_weights(tmp_path, "model.norm", lambda weight: weight * torch.nan)
    for temperature in (0, 1):
        done = whelp("generate", tmp_path, "--temperature", temperature, "--device", device, status=1)
        assert "logits" in done.stderr
        assert done.stdout.strip() == ""


def test_what_would_be_computed_otherwise_is_refused_by_name(whelp, tmp_path):
    new_model("gemma3_text", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    cases = [
        ("attn_logit_softcapping", 50.0),
        ("use_bidirectional_attention", True),
        ("final_logit_softcapping", 0),
        ("query_pre_attn_scalar", 0),
        ("sliding_window", None),
        ("sliding_window_pattern", 0),
        ("layer_types", ["full_attention"]),
        ("layer_types", ["chunked_attention"] * 3),
    ]
    for key, value in cases:
        (tmp_path / "config.json").write_text(json.dumps(config | {key: value}))
        assert key in whelp.refusal("generate", tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"query_pre_attn_scalar": 8}, {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}],
    ids=lambda change: next(iter(change)),
)
def test_gguf_refuses_what_llama_cpp_has_no_key_for(whelp, tmp_path, change):
    new_model("gemma3_text", tmp_path)
    edit(tmp_path / "config.json", **change)
    assert next(iter(change)) in whelp.refusal("export", tmp_path, "--format", "gguf", "--out", tmp_path / "a.gguf")


def test_the_gate_is_one_kernel_each_way(whelp, tmp_path):
    new_model("gemma3_text", tmp_path)
    sizes = ["--context", 16, "--row-length", 16, "--batch-size", 1]
    profile = whelp.json("bench", "finetune", "--model", tmp_path, "--device", "cpu", "--profile", *sizes)["profile"]
    config = json.loads((tmp_path / "config.json").read_text())
    gates = [row for row in profile if row["operation"].endswith(f"[16, {config['intermediate_size']}]")]
    calls = sum(row["calls"] for row in gates if not row["operation"].startswith("matmul"))
    assert calls == 2 * config["num_hidden_layers"]
