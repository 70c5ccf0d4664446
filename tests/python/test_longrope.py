"""LongRoPE turns all of a text by other factors once it outgrows the original context, whatever is beside it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
import tuning
import whelp as package
from conftest import Run
from families import (
    DEVICE,
    DEVICES,
    F32,
    LONGROPE,
    assert_close,
    edit,
    load,
    logits_of,
    new_model,
    probe,
    some_ids,
    with_gradients,
)
from serving import serve

ORIGINAL = 32


def new_phi(folder, original=ORIGINAL, **changes):
    """In the form of the published checkpoints."""
    new_model("phi4-mini", folder)
    rope = {"rope_parameters": ..., "rope_scaling": LONGROPE, "rope_theta": 10000.0, "partial_rotary_factor": 0.75}
    code = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    edit(folder / "config.json", **rope | changes, original_max_position_embeddings=original, auto_map=code)
    return load(folder)


@torch.no_grad()
def uncached(model, ids):
    return model(torch.tensor([ids]), use_cache=False).logits[0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("length", [ORIGINAL, ORIGINAL + 1])
def test_logits_and_gradients_match_on_either_side(whelp, tmp_path, length, device):
    model, ids = new_phi(tmp_path), some_ids(2, length)
    assert_close(probe(whelp, tmp_path, ids, device), with_gradients(model, ids))


# The larger one spans several chunks of a prompt, and the cache's first size.
@pytest.mark.parametrize("original", [ORIGINAL, 1040])
def test_decoding_gives_the_uncached_logits_whatever_the_cache_the_chunks_and_the_batch(tmp_path, original):
    model = new_phi(tmp_path, original)
    text = some_ids(1, original + 17)[0].tolist()

    def complete(server, length, tokens):
        body = {"prompt": text[:length], "max_tokens": tokens, "temperature": 0, "logprobs": 1, "ignore_eos": True}
        return json.loads(server.ask("/v1/completions", body).text)

    def check(reply, length, tokens):
        ids, expected = text[:length], []
        for _ in range(tokens):
            scores = uncached(model, ids)[-1].log_softmax(-1)[:259]
            ids.append(scores.argmax().item())
            expected.append(scores.max().item())
        assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=2e-4)

    short, long = (original - 12, 30), (original + 18, 10)
    with serve(tmp_path, *F32, "--context", 2 * original, "--batch-size", 1) as server:
        turns = [((original - 12, 2), 0), ((original, 1), original - 12), (long, 0), (long, original + 17), (short, 0)]
        for request, cached in turns:
            reply = complete(server, *request)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
            check(reply, *request)
    requests = [short, long, (5, 25)]
    with serve(tmp_path, *F32, "--batch-size", 3) as server, ThreadPoolExecutor() as pool:
        for request, reply in zip(requests, pool.map(lambda each: complete(server, *each), requests), strict=True):
            check(reply, *request)


def test_scores_do_not_depend_on_padding_or_on_chunks(tmp_path):
    model = new_phi(tmp_path, 300)
    texts = [some_ids(1, 319)[0, :length].tolist() for length in (290, 301, 302, 320)]
    with package.load(tmp_path, device=DEVICE, precision="f32") as ours:
        for ids, logprobs in zip(texts, ours.logprobs(texts), strict=True):
            expected = uncached(model, ids[:-1]).log_softmax(-1)[range(len(ids) - 1), ids[1:]]
            assert logprobs.tolist() == pytest.approx(expected.tolist(), abs=2e-4)
            assert_close({"logits": torch.tensor(ours.logits(ids))[:, :259]}, {"logits": uncached(model, ids)[:, :259]})


def test_each_row_takes_the_factors_that_it_takes_alone(whelp, tmp_path):
    model = new_phi(tmp_path / "phi", 45)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "phi")
    lengths = [len(tuning.ids_of(tokenizer, tuning.chat(*pair))) for pair in tuning.ANSWERS.items()]
    assert min(lengths) < 45 < 46 < max(lengths)
    labels = [len(answer) + 1 for answer in tuning.ANSWERS.values()]
    alone = [tuning.loss_on_answers(model, tokenizer, dict([pair])) for pair in tuning.ANSWERS.items()]
    loss = sum(count * each for count, each in zip(labels, alone, strict=True)) / sum(labels)
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()

    chats = tuning.write_chats(tmp_path / "chats.jsonl")
    settings = tuning.UNSET | {"model": tmp_path / "phi", "context": 128, "val": 0, "steps": 1, "precision": "f32"}
    for name, flags in [("packed", ["--batch-size", 2]), ("padded", ["--batch-size", 4, "--pack=false"])]:
        run = Run(chats, tmp_path / name, settings)
        whelp(*run.args(), *flags)
        assert tuning.figures(run) + tuning.figures(run, "grad_norm") == pytest.approx([loss.item(), norm], rel=1e-4)
    evaluated = whelp.json("eval", tmp_path / "phi", chats, "--context", 128, *F32)
    assert evaluated["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_a_run_that_lengthens_the_context_keeps_the_factors(whelp, tmp_path, verse):
    model = new_phi(tmp_path / "phi", max_position_embeddings=2 * ORIGINAL)
    run = Run(verse, tmp_path / "run", tuning.UNSET | {"model": tmp_path / "phi"})
    whelp(*run.args(steps=1, lr=1e-30, batch_size=1, context=4 * ORIGINAL, precision="f32"))
    for ids in (some_ids(1, ORIGINAL), some_ids(1, 4 * ORIGINAL)):
        torch.testing.assert_close(logits_of(load(run.out), ids), logits_of(model, ids))
        assert_close(probe(whelp, run.out, ids, DEVICE, "logits"), {"logits": logits_of(model, ids)})
