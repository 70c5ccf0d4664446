"""Cached and batched decoding give the tokens of PyTorch's uncached passes, and 8-bit weights stay near the floats."""

import peft
import pytest
import torch
import transformers
from conftest import DEVICE
from families import END, EOS, F32, new_model, randomized, save_tokenizer
from test_bdh_pytorch import PEER, write_folder
from test_bdh_pytorch import logits_of as bdh_logits

NEAR_TIE = 1e-3
NEW_TOKENS = 24
# The longest takes two passes of a transformer, and several chunks of BDH.
PROMPTS = ["a", "Once upon a time", "the wolf runs, " * 37, "Once upon a hill", "z" * 65]


class Transformer:
    ends = (EOS,)

    def __init__(self, kind, folder):
        self.folder, self.model, self.tokenizer = folder, new_model(kind, folder), save_tokenizer(folder)

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def next_logits(self, ids):
        return self.model(torch.tensor([ids]), use_cache=False).logits[0, -1, : END + 1]


class Bdh:
    ends = ()
    sizes = PEER["Workload"](128, context=640, layers=2, heads=2, width=32, dropout=0, batch_size=1, neurons=32)

    def __init__(self, folder):
        torch.manual_seed(0)
        self.folder, self.model = folder, randomized(PEER["Bdh"](self.sizes))
        self.angles = self.model.cos, self.model.sin
        write_folder(folder, self.model, self.sizes, "float")

    def encode(self, text):
        return list(text.encode())

    def next_logits(self, ids):
        self.model.cos, self.model.sin = (table[: len(ids)] for table in self.angles)
        return bdh_logits(self.model, torch.tensor([ids]), torch.matmul)[-1]


@pytest.fixture(scope="module", params=["gpt2", "llama", "qwen3", "bdh"])
def oracle(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return Bdh(folder) if request.param == "bdh" else Transformer(request.param, folder)


@torch.no_grad()
def assert_greedy(oracle, prompt, drawn, penalty=1.0):
    """Each token is the likeliest after a whole pass over those before it, unless the best two all but tie."""
    ids = oracle.encode(prompt)
    penalize = transformers.RepetitionPenaltyLogitsProcessor(penalty)
    for place, token in enumerate(drawn):
        logits = penalize(torch.tensor([ids]), oracle.next_logits(ids)[None])[0]
        assert logits[token] >= logits.max() - NEAR_TIE, f"token {place} after {prompt[:20]!r}"
        ids.append(token)
    assert not set(drawn[:-1]) & set(oracle.ends)
    assert len(drawn) == NEW_TOKENS or drawn[-1] in oracle.ends


def generate(folder, prompts, *flags):
    repeated = (word for prompt in prompts for word in ("--prompt", prompt))
    return ("generate", folder, *repeated, "--max-tokens", NEW_TOKENS, "--temperature", 0, *F32, *flags)


def batch_ids(whelp, *args):
    return [result["ids"] for result in whelp.json(*generate(*args))["results"]]


def test_one_prompt_gives_the_uncached_tokens(whelp, oracle):
    for prompt in PROMPTS[:3]:
        assert_greedy(oracle, prompt, whelp.json(*generate(oracle.folder, [prompt]))["ids"])


def test_a_batch_gives_the_uncached_tokens(whelp, oracle):
    for prompt, drawn in zip(PROMPTS, batch_ids(whelp, oracle.folder, PROMPTS), strict=True):
        assert_greedy(oracle, prompt, drawn)


def test_the_repetition_penalty_is_that_of_transformers(whelp, oracle):
    penalized = batch_ids(whelp, oracle.folder, PROMPTS, "--repetition-penalty", 1.7)
    for prompt, drawn in zip(PROMPTS, penalized, strict=True):
        assert_greedy(oracle, prompt, drawn, 1.7)
    assert penalized != batch_ids(whelp, oracle.folder, PROMPTS)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return Transformer("llama", tmp_path_factory.mktemp("llama"))


def test_prompts_beyond_the_largest_batch_wait_for_a_place(whelp, llama):
    prompts = [f"{number} wolves" for number in range(70)]
    results = batch_ids(whelp, llama.folder, prompts)
    assert len(results) == 70
    for number in (0, 63, 64, 69):
        assert_greedy(llama, prompts[number], results[number])


def test_a_prompt_draws_in_a_batch_what_it_draws_alone(whelp, llama):
    flags = ("--temperature", 1.5, "--seed", 7, "--top-k", 40, "--top-p", 0.9, "--min-p", 0.01)
    alone = [whelp.json(*generate(llama.folder, [prompt], *flags))["ids"] for prompt in PROMPTS[:2]]
    assert batch_ids(whelp, llama.folder, PROMPTS[:2], *flags) == alone
    assert batch_ids(whelp, llama.folder, PROMPTS[:2]) != alone


def test_a_min_p_of_1_leaves_the_likeliest_token(whelp, llama):
    assert_greedy(llama, "a", whelp.json(*generate(llama.folder, ["a"], "--temperature", 5, "--min-p", 1))["ids"])


def test_a_batch_is_printed_in_order(whelp, llama):
    args = generate(llama.folder, ["one", "two"])
    first, second = (result["text"] for result in whelp.json(*args)["results"])
    printed = whelp(*args, encoding=None, errors=None).stdout.decode()
    assert printed == f"==> 1 of 2 <==\none{first}\n\n==> 2 of 2 <==\ntwo{second}\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--min-p", 1.5), "--min-p"),
        (("--repetition-penalty", 0), "--repetition-penalty"),
        (("--quant", "int4"), "int4"),
        (("--system", "Be brief."), "add --chat"),
        (("--chat",), "--prompt"),
        (("--prompt", "a", "--prompt", b"\xff"), "--prompt 2 of 2"),
    ],
)
def test_refusals(whelp, llama, flags, message):
    assert message in whelp.refusal("generate", llama.folder, *flags, *F32)


def assert_int8_is_near(whelp, folder, precision):
    def run(*args, **options):
        return whelp.json(*args, "--device", DEVICE, "--precision", precision, **options)

    text = "the wolf runs over the river, and the moon sleeps. " * 6
    exact, rounded = (run("eval", folder, "-", *flags, input=text)["loss"] for flags in ((), ("--quant", "int8")))
    assert 0 < abs(rounded - exact) < 0.005 * exact
    return run(*generate(folder, ["the wolf"], "--quant", "int8"))["ids"]


@torch.no_grad()
def assert_nearly_greedy(oracle, prompt, drawn):
    """Rounding moves each logit by a small part of their spread, which is how far a wrong product would."""
    ids = oracle.encode(prompt)
    for token in drawn:
        logits = oracle.next_logits(ids)
        assert logits[token] >= logits.max() - 0.2 * logits.std()
        ids.append(token)


@pytest.mark.parametrize("precision", ["f32", "f16" if DEVICE.startswith("webgpu") else "bf16"])
def test_int8_stays_near_the_floats(whelp, oracle, precision):
    assert_nearly_greedy(oracle, "the wolf", assert_int8_is_near(whelp, oracle.folder, precision))


def test_int8_keeps_an_adapter(whelp, tmp_path):
    oracle = Transformer("llama", tmp_path / "base")
    config = peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", target_modules="all-linear")
    oracle.model = randomized(peft.get_peft_model(oracle.model, config))
    oracle.model.save_pretrained(tmp_path / "adapter")
    assert_nearly_greedy(oracle, "the wolf", assert_int8_is_near(whelp, tmp_path / "adapter", "f32"))
