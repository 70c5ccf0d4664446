"""Real models from the hub give in whelp what they give in transformers."""

import functools
import os
import subprocess

import pytest
import torch
from downloading import downloaded
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

DEVICE = os.environ.get("WHELP_TEST_DEVICE", "cpu")
GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Alan Turing theorized that computers would one day become"


@functools.cache
def loaded(name):
    folder = downloaded(name)
    return folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def greedy(model, ids):
    ids = torch.tensor([ids])
    drawn = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=50, do_sample=False)
    return drawn[0, ids.shape[1] :].tolist()


def generate(folder, prompt):
    options = ("--max-tokens", 50, "--temperature", 0, "--device", DEVICE, "--precision", "f32")
    return ("generate", folder, "--prompt", prompt, *options)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_logits_and_fifty_greedy_tokens_are_the_same(whelp, tmp_path, name):
    folder, model = loaded(name)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer(PROMPT).input_ids
    expected = greedy(model, prompt)
    result = whelp.json(*generate(folder, PROMPT))
    assert len(expected) == 50
    assert result["ids"] == expected
    assert result["text"] == tokenizer.decode(expected, clean_up_tokenization_spaces=False)

    ids = torch.tensor([prompt + expected])
    save_file({"ids": ids[None].int()}, tmp_path / "ids")
    probe = whelp.program.with_name("whelp_probe")
    subprocess.run([probe, folder, tmp_path / "ids", tmp_path / "results", DEVICE, "logits"], check=True)
    logits = load_file(tmp_path / "results")["logits"][:, : model.config.vocab_size]
    with torch.no_grad():
        error = (logits - model(ids[:, :-1]).logits[0]).abs().max().item()
    print(f"{name} on {DEVICE}: logits differ by at most {error:.1e}")
    assert error <= 1e-3


def test_a_chat_gives_the_same_answer_and_stops(whelp):
    folder, model = loaded(SMOL)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    question = "What is the capital of France?"
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    expected = greedy(model, tokenizer(text, add_special_tokens=False).input_ids)
    assert expected[-1] == tokenizer.eos_token_id
    assert whelp(*generate(folder, question), "--chat").stdout == tokenizer.decode(expected[:-1]) + "\n"
