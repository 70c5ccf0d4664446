"""An adapter's folder: what PEFT wrote is read, its base is found, and it is applied once."""

import json
import shutil

import peft
import pytest
import torch
from conftest import Run
from safetensors.torch import load_file
from test_fine_tuning import write_model
from tuning import UNSET, load, write_chats


@pytest.fixture
def weights_of(whelp, tmp_path):
    def exported(model, **options):
        whelp("export", model, "--format", "hf", "--out", tmp_path / "exported", "--force", **options)
        return {name: weight.clone() for name, weight in load_file(tmp_path / "exported" / "model.safetensors").items()}

    return exported


def adapt_with_peft(base, folder, **settings):
    model = peft.get_peft_model(load(base), peft.LoraConfig(r=2, target_modules="all-linear", **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return model.eval()


def adapt_with_whelp(whelp, base, folder, **options):
    run = Run(write_chats(base.parent / "chats.jsonl"), folder, UNSET | {"model": base, "lora": 2, "steps": 2})
    whelp(*run.args(), **options)
    return run


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("llama", [257, 3]), ("qwen3", [257, 3]), ("qwen3", {"embed_tokens": [5], "lm_head": [257, 0, 9]})],
    ids=str,
)
def test_trainable_tokens_from_peft_are_read(whelp, weights_of, tmp_path, family, tokens):
    base = write_model(tmp_path / "base", family)
    merged = adapt_with_peft(base, tmp_path / "adapter", trainable_token_indices=tokens).merge_and_unload()
    for name, weight in weights_of(tmp_path / "adapter").items():
        torch.testing.assert_close(weight, merged.get_parameter(name))
    chats = write_chats(tmp_path / "chats.jsonl")
    losses = [
        whelp.json("eval", tmp_path / name, chats, "--precision", "f32")["loss"] for name in ("adapter", "exported")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("beside", ["merged", "base"])
@pytest.mark.parametrize("maker", ["peft", "whelp"])
def test_an_adapter_beside_weights_is_applied_once(whelp, weights_of, tmp_path, maker, beside):
    base, adapter = write_model(tmp_path / "base"), tmp_path / "adapter"
    adapt_with_peft(base, adapter) if maker == "peft" else adapt_with_whelp(whelp, base, adapter)
    expected = weights_of(adapter)
    both = shutil.copytree(tmp_path / "exported" if beside == "merged" else base, tmp_path / "both")
    for file in adapter.glob("adapter_*"):
        shutil.copy(file, both)
    torch.testing.assert_close(weights_of(both), expected, rtol=0, atol=0)

    shutil.rmtree(base)
    if maker == "whelp":
        torch.testing.assert_close(weights_of(both), expected, rtol=0, atol=0)
    else:
        assert "If the weights beside it are merged" in whelp.refusal("generate", both, "--prompt", "a")


def test_a_cached_repository_of_merged_weights_leaves_its_adapter_out(whelp, weights_of, tmp_path):
    adapt_with_peft(write_model(tmp_path / "base"), tmp_path / "adapter")
    expected = weights_of(tmp_path / "adapter")
    repository, commit = tmp_path / "hub" / "models--den--wolf", "1" * 40
    snapshot = shutil.copytree(tmp_path / "exported", repository / "snapshots" / commit)
    shutil.copytree(tmp_path / "adapter", snapshot, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "base")
    found = weights_of(f"den/wolf@{commit}", env={"HF_HUB_CACHE": str(tmp_path / "hub")})
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("start", "name"), [("project", "./models/base"), ("elsewhere", "../../models/base")])
def test_no_saved_file_has_an_absolute_path_and_the_base_is_found(
    whelp, weights_of, tmp_path, monkeypatch, start, name
):
    base, folder = write_model(tmp_path / "project" / "models" / "base"), tmp_path / "project" / "runs" / "one"
    (tmp_path / "elsewhere").mkdir()
    run = adapt_with_whelp(whelp, base, folder, cwd=tmp_path / start)
    assert [file for file, data in run.files().items() if str(tmp_path).encode() in data] == []
    assert json.loads(run.files()["adapter_config.json"])["base_model_name_or_path"] == name
    if start == "project":
        monkeypatch.chdir(tmp_path / start)
        peft.AutoPeftModelForCausalLM.from_pretrained("runs/one")

    expected = weights_of(folder)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    torch.testing.assert_close(weights_of(moved / "runs" / "one", cwd=tmp_path / "elsewhere"), expected)
