"""`whelp train --optimizer`: each one's options, defaults and state."""

import re
import tomllib

import pytest
from safetensors.numpy import load_file

ADAMW = {"beta1", "beta2", "epsilon", "raw_epsilon"}
OPTIONS = {
    "adamw": ADAMW,
    "sgd": {"momentum", "dampening", "nesterov"},
    "adagrad": {"epsilon"},
    "lamb": {"beta1", "beta2", "epsilon"},
    "muon": {"momentum", "nesterov", "ns_steps", "adamw_lr", *ADAMW},
}
ALL_OPTIONS = set().union(*OPTIONS.values())
UNUSUAL = {"beta1": 0.5, "beta2": 0.5, "epsilon": 1e-3, "momentum": 0.5, "dampening": 0.5, "ns_steps": 2}
UNUSUAL |= {"adamw_lr": 0.005}


def settings_of(run):
    return tomllib.loads((run.out / "run.toml").read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    ("optimizer", "states"),
    [
        ("adamw", {"adamw.m", "adamw.v", "adamw.count"}),
        ("sgd", {"sgd.m", "sgd.count"}),
        ("adagrad", {"adagrad.v"}),
        ("lamb", {"lamb.m", "lamb.v", "lamb.count"}),
        ("muon", {"muon.m", "adamw.m", "adamw.v", "adamw.count"}),
    ],
)
def test_learns_at_its_defaults_and_resumes_byte_for_byte(whelp, new_run, optimizer, states):
    run = new_run(optimizer=optimizer, lr=None, steps=200, save_every=170)
    assert whelp.json(*run.args())["best_val_loss"] < 0.7 * run.metrics("loss")[0]["loss"]
    assert set(settings_of(run)) & ALL_OPTIONS == OPTIONS[optimizer]
    names = load_file(run.checkpoints()[-1]).keys() - {"~crc32"}
    assert {".".join(name.split(".")[:2]) for name in names if not name.startswith("model.")} == states

    expected = run.outcome()
    run.checkpoints()[-1].unlink()
    (run.out / "model.safetensors").unlink()
    assert "resuming after step 170" in whelp("train", "--out", run.out, "--resume").stderr
    assert run.outcome() == expected


@pytest.mark.parametrize("optimizer", OPTIONS)
def test_every_option_counts_and_is_recorded(whelp, new_run, optimizer):
    def train(name, *flags):
        run = new_run(name, optimizer=optimizer, steps=3, eval_tokens=64)
        whelp(*run.args(), *flags)
        return settings_of(run), (run.out / "model.safetensors").read_bytes()

    defaults, usual = train("usual")
    for option in OPTIONS[optimizer]:
        value = UNUSUAL.get(option, not defaults[option])
        settings, weights = train(option, f"--{option}={str(value).lower()}")
        assert settings == defaults | {option: value}
        assert weights != usual, option


@pytest.mark.parametrize("optimizer", OPTIONS)
def test_the_options_of_others_are_refused_by_name(whelp, new_run, optimizer):
    run = new_run(optimizer=optimizer)
    for option in ALL_OPTIONS - OPTIONS[optimizer]:
        assert f"{optimizer} has no {option}" in whelp.refusal(*run.args(**{option: UNUSUAL.get(option, True)}))
    assert not run.out.exists()


def test_a_resumed_run_keeps_its_optimizer(whelp, new_run):
    run = new_run(steps=2, optimizer="sgd", nesterov=True)
    whelp(*run.args())
    resume = ("train", "--out", run.out, "--resume")
    assert "optimizer is 'sgd' in the run, not 'lamb'" in whelp.refusal(*resume, "--optimizer", "lamb")
    assert "nesterov is true in the run, not false" in whelp.refusal(*resume, "--nesterov=false")
    assert "sgd has no beta1" in whelp.refusal(*resume, "--beta1", 0.5)


def test_help_gives_the_defaults_of_each(whelp):
    text = re.sub(r"\s+", " ", whelp("train", "--help").stdout)
    assert "[adamw, muon: 1e-08; adagrad: 1e-10; lamb: 1e-06]" in text
    assert "[sgd: false; muon: true]" in text
    assert "warm-up [adamw: the preset's; sgd: " in text
