"""Each entry of families.py is the same model in whelp as in transformers and peft. Nothing is downloaded."""

import json

import peft
import pytest
import torch
import transformers
import tuning
from conftest import REPOSITORY, Run
from families import (
    BOS,
    DEVICES,
    END,
    EOS,
    FAMILIES,
    assert_close,
    assert_same_logits,
    edit,
    generate,
    greedy,
    load,
    logits_of,
    new_model,
    probe,
    randomized,
    save_tokenizer,
    some_ids,
    with_gradients,
)
from serving import serve

MODEL_TYPES = sorted({family.model_type for family in FAMILIES.values()})
BUILT_IN = sorted(path.stem for path in (REPOSITORY / "src" / "models" / "families").glob("*.cpp"))


def tuned(whelp, folder, **settings):
    """The folder of a run that changes the model well beyond the tests' tolerance."""
    chats = tuning.write_chats(folder.parent / "chats.jsonl")
    run = Run(chats, folder.parent / "run", tuning.UNSET | {"model": folder, "steps": 2, "lr": 0.05, "warmup": 0})
    whelp(*run.args(precision="f32", **settings))
    return run.out


def test_every_family_that_transformers_has_is_in_the_table():
    assert [name for name in BUILT_IN if name in transformers.CONFIG_MAPPING] == MODEL_TYPES


def test_an_unknown_family_is_refused_with_the_known_ones(whelp, tmp_path):
    new_model("llama", tmp_path)
    edit(tmp_path / "config.json", model_type="wolf")
    message = whelp.refusal("generate", tmp_path)
    assert [name for name in ["wolf", "gemma4", *BUILT_IN] if json.dumps(name) not in message] == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", FAMILIES)
def test_logits_and_gradients_match(whelp, tmp_path, kind, device):
    model = new_model(kind, tmp_path)
    assert_close(probe(whelp, tmp_path, some_ids(), device), with_gradients(model, some_ids()))


@pytest.mark.parametrize("kind", FAMILIES)
def test_decoding_from_the_kv_cache_gives_the_greedy_tokens(whelp, tmp_path, kind):
    model, tokenizer = new_model(kind, tmp_path), save_tokenizer(tmp_path)
    long_prompt = ("a long prompt, " * 68)[: model.config.max_position_embeddings - 16]
    for prompt in ["", "Once </s> upon", long_prompt]:
        assert generate(whelp, tmp_path, prompt)["ids"] == greedy(model, tokenizer.encode(prompt).ids).tolist()


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_each_step_of_decoding_has_the_log_probability_of_an_uncached_pass_on_every_back_end(tmp_path, kind):
    model, prompt = new_model(kind, tmp_path), some_ids(1, 10)[0].tolist()
    ids, expected = list(prompt), []
    for _ in range(12):
        scores = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(-1)[: END + 1]
        ids.append(scores.argmax().item())
        expected.append(scores.max().item())
    body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    for device in DEVICES:
        with serve(tmp_path, "--device", device, "--precision", "f32", "--context", 64) as server:
            [choice] = json.loads(server.ask("/v1/completions", body).text)["choices"]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2e-4), device


@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_an_adapter_from_peft_has_its_gradients_and_merges(whelp, tmp_path, kind):
    base = new_model(kind, tmp_path / "base")
    is_flipped = any(isinstance(module, transformers.Conv1D) for module in base.modules())
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", fan_in_fan_out=is_flipped)
    model = randomized(peft.get_peft_model(base, config))
    model.save_pretrained(tmp_path / "adapter")
    expected = with_gradients(model, some_ids())
    assert_close(probe(whelp, tmp_path / "adapter", some_ids()), expected)
    whelp("export", tmp_path / "adapter", "--format", "hf", "--out", tmp_path / "merged")
    assert_close({"logits": logits_of(load(tmp_path / "merged"), some_ids())}, {"logits": expected["logits"]})


@pytest.mark.parametrize("lora", [None, 4], ids=["full", "lora"])
@pytest.mark.parametrize("kind", MODEL_TYPES)
def test_a_fine_tuned_model_is_the_same_in_transformers_and_peft(whelp, tmp_path, kind, lora):
    base = new_model(kind, tmp_path / "base")
    folder = tuned(whelp, tmp_path / "base", lora=lora, lora_layout=lora and tuning.LORA_LAYOUT)
    model = tuning.load(folder).eval() if lora else load(folder)
    assert_same_logits(whelp, folder, model)
    assert (logits_of(model, some_ids()) - logits_of(base, some_ids())).abs().max() > 0.1


def test_a_qwen_is_tuned_and_resumed_under_the_architecture_llama(whelp, tmp_path):
    """Earlier versions stored that name for it."""
    new_model("qwen3", tmp_path / "base")
    folder = tuned(whelp, tmp_path / "base", architecture="llama")
    assert whelp.json("train", "--out", folder, "--resume", "--steps", 3)["steps"] == 3
    assert load(folder).config.model_type == "qwen3"


@pytest.mark.parametrize("kind", [kind for kind in MODEL_TYPES if kind != "bitnet"])  # see test_bitnet.py
def test_a_model_from_scratch_is_the_same_in_transformers(whelp, new_run, kind):
    run = new_run(architecture=kind, layers=2, tokenizer="byte", steps=2, precision="f32")
    whelp(*run.args())
    model = load(run.out)
    assert model.config.model_type == kind
    assert_same_logits(whelp, run.out, model, some_ids(2, 16) % 256)


@pytest.mark.parametrize("kind", FAMILIES)
def test_an_exported_folder_is_the_same_model_in_transformers(whelp, tmp_path, kind):
    model = new_model(kind, tmp_path / "model", torch.bfloat16)
    result = whelp.json("export", tmp_path / "model", "--format", "hf", "--out", tmp_path / "new" / "copy")
    assert result["bytes"] == sum(path.stat().st_size for path in (tmp_path / "new" / "copy").iterdir())
    copy = load(tmp_path / "new" / "copy")
    assert torch.equal(logits_of(copy, some_ids()), logits_of(model, some_ids()))
    assert (copy.generation_config.bos_token_id, copy.generation_config.eos_token_id) == (BOS, EOS)
