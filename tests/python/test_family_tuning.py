"""Each entry of families.py trains on packed rows as on the rows alone, and as with peft.

test_packed_rows.py does so for two families on every back end, at sizes that the fused kernels take.
"""

import peft
import pytest
import torch
import transformers
import tuning
from conftest import Run
from families import FAMILIES, new_model
from test_bitnet import new_bitnet
from test_longrope import new_phi

STEPS, LR = 20, 0.002
SETTINGS = {"context": 128, "val": 0, "warmup": 0, "schedule": "constant", "weight_decay": 0, "precision": "f32"}
SETTINGS |= {"steps": STEPS, "eval_every": STEPS, "lr": LR, "lora": 4, "lora_layout": tuning.LORA_LAYOUT}


def follow_peft(whelp, tmp_path, loss_error=1e-3, norm_error=5e-3, **more):
    chats = tuning.write_chats(tmp_path / "chats.jsonl")
    settings = tuning.UNSET | SETTINGS | {"model": tmp_path / "base"} | more
    untrained, packed, alone = (Run(chats, tmp_path / name, settings) for name in ("untrained", "packed", "alone"))
    whelp(*untrained.args(steps=1, lr=1e-30))
    whelp(*packed.args(batch_size=2))
    whelp(*alone.args(batch_size=len(tuning.ANSWERS)), "--pack=false")

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "base")
    losses, norms = tuning.train_with_adamw(tuning.load(untrained.out, trainable=True), tokenizer, STEPS, LR)
    assert losses[-1] < losses[0] - 0.1
    for run in (packed, alone):
        assert tuning.figures(run) == pytest.approx(losses, rel=loss_error)
        assert tuning.figures(run, "grad_norm") == pytest.approx(norms, rel=norm_error)
    for key in ("loss", "grad_norm"):
        assert tuning.figures(packed, key)[0] == pytest.approx(tuning.figures(alone, key)[0], rel=1e-4)


@pytest.mark.parametrize("kind", FAMILIES)
def test_twenty_steps_of_lora_follow_peft_with_rows_packed_or_alone(whelp, tmp_path, kind):
    new_model(kind, tmp_path / "base")
    # These versions take the names of a dense layer's matrices for the experts'.
    is_confused = kind == "qwen3_moe-odd" and peft.__version__.startswith(("0.19.", "0.20.", "0.21."))
    follow_peft(whelp, tmp_path, lora_modules="q_proj,k_proj,v_proj,o_proj,gate_up_proj" if is_confused else None)


def test_so_do_rows_past_the_original_context_of_longrope(whelp, tmp_path):
    new_phi(tmp_path / "base", original=16)
    follow_peft(whelp, tmp_path)


@torch.compiler.set_stance("force_eager")
def test_so_does_a_bitnet_that_rounds(whelp, tmp_path):
    """Roundings fall either way: with weights that differ by 1e-6, peft's own runs are a third of these bounds apart.

    test_bitnet.py compares the gradients exactly.
    """
    new_bitnet("online", tmp_path / "base")
    follow_peft(whelp, tmp_path, loss_error=3e-3, norm_error=6e-2)
