"""Checkpoints with towers: whelp runs their text model, and what it saves loads into their own class."""

import json
import shutil

import peft
import pytest
import torch
import transformers
import tuning
from conftest import Run
from families import (
    END,
    EOS,
    F32,
    FAMILIES,
    TEMPLATE,
    assert_same_logits,
    edit,
    logits_of,
    randomized,
    save_tokenizer,
    some_ids,
    with_layer_scalars,
)
from safetensors.torch import load_file, save_file

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 8, "patch_size": 4}
GEMMA4_VISION = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 4, "position_embedding_size": 4}
GEMMA4_AUDIO = TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
QWEN_VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4}

# The entry of FAMILIES that is the text model, changes to it, and the settings around it.
CHECKPOINTS = {
    # This class computes without the text model's soft cap.
    "gemma3": ("gemma3_text-scaled", {}, {"vision_config": VISION, "mm_tokens_per_image": 1}),
    "gemma4": ("gemma4_text", {"pad_token_id": 269}, {"vision_config": GEMMA4_VISION, "audio_config": GEMMA4_AUDIO}),
    "mistral3": ("ministral3", {}, {"vision_config": VISION, "image_token_index": 269}),
    "qwen3_5": ("qwen3_5_text", {}, {"vision_config": QWEN_VISION}),
}
PROCESSOR = {"processor_config.json": '{"image_seq_length": 1}', "preprocessor_config.json": '{"do_resize":  true}'}
SAID = "takes only its text model"


def load(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True, dtype=torch.float32
    )
    assert not any(report.values()), report
    return model.eval()


def new_checkpoint(model_type, folder, **saving):
    """In bf16, as they are published."""
    kind, changes, settings = CHECKPOINTS[model_type]
    text = FAMILIES[kind].config(**changes)
    around = json.loads(json.dumps(settings)) | {"tie_word_embeddings": text.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(model_type, text_config=text.to_dict(), **around)
    torch.manual_seed(0)
    model = with_layer_scalars(randomized(transformers.AutoModelForImageTextToText.from_config(config)))
    model.bfloat16().save_pretrained(folder, **saving)
    save_tokenizer(folder)
    for name, text in PROCESSOR.items():
        (folder / name).write_text(text)
    if model_type == "qwen3_5":
        rewrite(folder / "model.safetensors", lambda key: key, {"mtp.fc.weight": torch.randn(3, 5)})
    return load(folder)


def rewrite(path, rename, more=None):
    save_file({rename(key): tensor for key, tensor in load_file(path).items()} | (more or {}), path, {"format": "pt"})


def tensors_in(folder):
    return {key: tensor for path in folder.glob("model*.safetensors") for key, tensor in load_file(path).items()}


def assert_nothing_lost(folder, tensors, config):
    """Of a checkpoint that had these."""
    saved = tensors_in(folder)
    assert saved.keys() == tensors.keys()
    others = {key: tensor for key, tensor in tensors.items() if "language_model" not in key and "lm_head" not in key}
    assert len(others) > 10
    torch.testing.assert_close({key: saved[key] for key in others}, others, rtol=0, atol=0)
    assert {name: (folder / name).read_text() for name in PROCESSOR} == PROCESSOR
    written = config_in(folder)
    assert written["text_config"] == {key: value for key, value in config["text_config"].items() if key != "dtype"}
    kept = config.keys() - {"text_config", "dtype"}
    assert {key: written[key] for key in kept} == {key: config[key] for key in kept}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def new_run(tmp_path, **settings):
    chats = tuning.write_chats(tmp_path / "chats.jsonl")
    usual = {"model": tmp_path / "base", "steps": 2, "lr": 0.05, "warmup": 0, "precision": "f32"}
    return Run(chats, tmp_path / "run", tuning.UNSET | usual | settings)


def differ(logits, others):
    return (logits - others).abs().max() > 0.1


@pytest.mark.parametrize("model_type", CHECKPOINTS)
def test_the_text_model_runs_and_is_what_gguf_gets(whelp, tmp_path, model_type):
    whole, text = tmp_path / "whole", tmp_path / "text"
    assert_same_logits(whelp, whole, new_checkpoint(model_type, whole))
    assert SAID in whelp("generate", whole, "--max-tokens", 1, *F32).stderr

    shutil.copytree(whole, text)
    config = config_in(whole)["text_config"] | ({"final_logit_softcapping": None} if model_type == "gemma3" else {})
    (text / "config.json").write_text(json.dumps(config))
    for folder in (whole, text):
        done = whelp("export", folder, "--format", "gguf", "--out", folder / "model.gguf")
        assert (SAID in done.stderr) == (folder == whole)
    assert (whole / "model.gguf").read_bytes() == (text / "model.gguf").read_bytes()


@pytest.mark.parametrize("model_type", CHECKPOINTS)
def test_an_adapter_loads_into_the_checkpoints_class_and_merges_with_its_towers(whelp, tmp_path, model_type):
    base = new_checkpoint(model_type, tmp_path / "base")
    before = logits_of(base, some_ids())
    run = new_run(tmp_path, lora=4)
    whelp(*run.args())
    model = peft.PeftModel.from_pretrained(base, run.out).eval()
    stored = load_file(run.out / "adapter_model.safetensors")
    assert any("trainable_tokens" in key for key in stored)
    assert peft.get_peft_model_state_dict(model, save_embedding_layers=False).keys() == stored.keys()
    assert differ(logits_of(model, some_ids()), before)
    assert_same_logits(whelp, run.out, model)

    whelp("export", run.out, "--format", "hf", "--out", tmp_path / "merged")
    assert_same_logits(whelp, run.out, load(tmp_path / "merged"))
    assert_nothing_lost(tmp_path / "merged", tensors_in(tmp_path / "base"), config_in(tmp_path / "base"))


@pytest.mark.parametrize("model_type", CHECKPOINTS)
def test_a_tuned_model_keeps_its_towers_though_the_base_has_gone(whelp, tmp_path, model_type):
    before = logits_of(new_checkpoint(model_type, tmp_path / "base"), some_ids())
    tensors, config = tensors_in(tmp_path / "base"), config_in(tmp_path / "base")
    run = new_run(tmp_path, keep="last")
    whelp(*run.args(steps=1))
    assert_nothing_lost(run.out, tensors, config)
    shutil.rmtree(tmp_path / "base")
    (run.out / "model.safetensors").unlink()
    whelp("train", "--out", run.out, "--resume", "--steps", 2)
    assert_nothing_lost(run.out, tensors, config)
    model = load(run.out)
    assert differ(logits_of(model, some_ids()), before)
    assert_same_logits(whelp, run.out, model)


def test_a_run_that_has_lost_the_towers_says_how_to_go_on(whelp, tmp_path):
    new_checkpoint("gemma3", tmp_path / "base", max_shard_size="20KB")
    run = new_run(tmp_path, keep="last")
    whelp(*run.args(steps=1))
    carried = run.out / "checkpoints" / "carried.safetensors"
    carried.unlink()
    resume = ["train", "--out", run.out, "--resume", "--steps", 2]
    assert "a copy of the run's model.safetensors" in whelp.refusal(*resume)
    shutil.copy(run.out / "model.safetensors", carried)
    whelp(*resume)
    assert_nothing_lost(run.out, tensors_in(tmp_path / "base"), config_in(tmp_path / "base"))


def test_a_longer_context_is_saved_in_the_text_config(whelp, tmp_path):
    new_checkpoint("gemma3", tmp_path / "base")
    text = config_in(tmp_path / "base")["text_config"]
    edit(tmp_path / "base" / "config.json", text_config=text | {"max_position_embeddings": 64})
    run = new_run(tmp_path, steps=1, context=96)
    whelp(*run.args())
    assert load(run.out).config.text_config.max_position_embeddings == 96


def test_a_longer_context_does_not_move_yarn(whelp, tmp_path):
    new_checkpoint("qwen3_5", tmp_path / "base")
    text = config_in(tmp_path / "base")["text_config"]
    text["rope_parameters"] |= {"rope_type": "yarn", "factor": 2.0}
    edit(tmp_path / "base" / "config.json", text_config=text | {"max_position_embeddings": 64})
    assert "original_max_position_embeddings" in whelp.refusal(*new_run(tmp_path, context=96).args())


@pytest.mark.parametrize("model_type", CHECKPOINTS)
def test_an_adapter_from_peft_runs_without_its_part_in_the_towers(whelp, tmp_path, model_type):
    base = new_checkpoint(model_type, tmp_path / "base")
    model = randomized(peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules="all-linear")))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(whelp, tmp_path / "adapter", model)
    save_tokenizer(tmp_path / "adapter")
    done = whelp("export", tmp_path / "adapter", "--format", "hf", "--out", tmp_path / "merged")
    assert "of the towers" in done.stderr
    assert_nothing_lost(tmp_path / "merged", tensors_in(tmp_path / "base"), config_in(tmp_path / "base"))


def test_adapters_with_older_names_or_for_towers_alone(whelp, tmp_path):
    base, adapter = new_checkpoint("gemma3", tmp_path / "base"), tmp_path / "adapter"
    model = randomized(peft.get_peft_model(base, peft.LoraConfig(r=3, target_modules=["q_proj"])))
    path = adapter / "adapter_model.safetensors"
    for start in ("language_model.model.", "model."):
        model.save_pretrained(adapter)
        rewrite(path, lambda key, start=start: key.replace("model.language_model.", start))
        assert_same_logits(whelp, adapter, model)
    save_file({key: tensor for key, tensor in load_file(path).items() if "vision_tower" in key}, path)
    assert "only towers, such as 'model.vision_tower" in whelp.refusal("generate", adapter)


def test_the_forms_of_published_files_are_read(whelp, tmp_path):
    model = new_checkpoint("gemma3", tmp_path)
    assert "language_model.lm_head.weight" in tensors_in(tmp_path)
    save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, tmp_path / "model.safetensors")
    text = config_in(tmp_path)["text_config"]
    defaults = {"model_type", "hidden_activation", "rms_norm_eps", "attention_bias", "tie_word_embeddings"}
    edit(tmp_path / "config.json", text_config={key: value for key, value in text.items() if key not in defaults})
    assert_same_logits(whelp, tmp_path, model)
    edit(tmp_path / "config.json", text_config=text, tie_word_embeddings=...)
    assert_same_logits(whelp, tmp_path, model)


@pytest.mark.parametrize(("outer", "ends"), [(..., EOS), ([EOS, END], [EOS, END])], ids=["inside", "outside"])
def test_eos_tokens_come_from_either_part_of_the_config(whelp, tmp_path, outer, ends):
    base = tmp_path / "base"
    new_checkpoint("gemma3", base)
    (base / "generation_config.json").unlink()
    edit(base / "tokenizer_config.json", eos_token=...)
    edit(base / "config.json", eos_token_id=outer)
    whelp("export", base, "--format", "hf", "--out", tmp_path / "copy")
    assert load(tmp_path / "copy").generation_config.eos_token_id == ends


def test_the_processors_template_is_used_and_kept_until_a_run_replaces_it(whelp, tmp_path):
    base = tmp_path / "base"
    new_checkpoint("gemma3", base)
    chat = ["chat", base, "--max-tokens", 4, "--temperature", 0, *F32]
    expected = whelp.json(*chat, input="Hi\n")
    edit(base / "tokenizer_config.json", chat_template=...)
    (base / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    answer = whelp.json(*chat, input="Hi\n")
    assert (answer["prompt_tokens"], answer["ids"]) == (expected["prompt_tokens"], expected["ids"])
    whelp("export", base, "--format", "hf", "--out", tmp_path / "copy")
    assert (tmp_path / "copy" / "chat_template.json").read_text() == (base / "chat_template.json").read_text()

    (tmp_path / "own.jinja").write_text(tuning.TEMPLATE)
    run = new_run(tmp_path, steps=1, chat_template=tmp_path / "own.jinja")
    whelp(*run.args())
    assert [path.read_text() for path in run.out.glob("chat_template.*")] == [tuning.TEMPLATE]


def test_what_is_not_understood_is_refused_by_name(whelp, tmp_path):
    new_checkpoint("gemma3", tmp_path)
    config = config_in(tmp_path)
    cases = [
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"is_causal": False}, "is_causal"),
        ({"text_config": config["text_config"] | {"per_layer_config": {"0": {"skip": ["mlp"]}}}}, "per_layer_config"),
        ({"tie_word_embeddings": "yes"}, "tie_word_embeddings"),
        ({"text_config": None}, "text_config"),
        ({"text_config": config["text_config"] | {"model_type": "llama"}}, 'only "gemma3_text" there'),
        ({"text_config": config["text_config"] | {"attn_logit_softcapping": 5.0}}, "attn_logit_softcapping"),
        ({"model_type": "llava"}, '"gemma3"'),
    ]
    for changes, cause in cases:
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        assert cause in whelp.refusal("generate", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    rewrite(tmp_path / "model.safetensors", lambda key: key, {"smell_tower.weight": torch.ones(1)})
    assert "smell_tower.weight" in whelp.refusal("generate", tmp_path)
