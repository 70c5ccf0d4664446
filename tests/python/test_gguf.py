"""llama.cpp loads what `whelp export --format gguf` writes, splits text as whelp does, and writes the same text."""

import json
import os
import random
import shutil
import subprocess
import sys
from functools import cached_property
from pathlib import Path

import pytest
import torch
from downloading import downloaded
from families import FAMILIES, LONGROPE, with_layer_scalars
from split_patterns import GPT4O, LLAMA3, QWEN2, QWEN35, TEKKEN
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

STORED = Path(__file__).resolve().parents[1] / "stored"
DEVICE = ("--device", "cpu", "--precision", "f32")
TOKENS = 24
# How far below transformers' best logit a greedy token may be.
NEAR_TIE = {"f16": 0.05, "q8_0": 0.3}

PROMPT = "the wolf runs under a moon and the café sleeps over a river and a whelp"
WORDS = [*PROMPT.split(), "I'M", "it's", "7", "12345", "猫", "...", "\\n", ",", "\n", "\n\n", "\t"]
CHAT = "{% for m in messages %}<s>{{ m.role }} says {{ m.content }}</s>{% endfor %}<s>"
VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(VISIBLE)))
}


def text_of(seed, words):
    draw = random.Random(seed)
    return "".join(draw.choice(["", " ", " ", "  "]) + draw.choice(WORDS) for _ in range(words))


TEXT = text_of("unseen", 400)
STRANGE = " 🐕 Führer\r\n<s>a</s> <|endoftext|><tool> ½ <|im_end|>\n"


def llama_cpp(program, *args):
    path = shutil.which(program, path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
    if path is None:
        pytest.skip(f"needs {program}, of llama.cpp")
    command = [path, *map(str, args)]
    # llama-simple has no flag for its 4 threads, which spin against each other on fewer cores.
    env = {**os.environ, "OMP_THREAD_LIMIT": "1"}
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=300, check=False)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


class Exported:
    """A model's folder, with what llama.cpp and transformers make of it."""

    def __init__(self, whelp, folder, scratch, reference=None):
        self.whelp, self.folder, self.scratch = whelp, folder, scratch
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        if reference is not None:
            self.reference = reference

    @cached_property
    def reference(self):
        return AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32).eval()

    def file(self, quant="f16"):
        path = self.scratch / f"{quant} é.gguf"
        if not path.exists():
            result = self.whelp.json("export", self.folder, "--format", "gguf", "--quant", quant, "--out", path)
            assert (result["path"], result["bytes"]) == (str(path), path.stat().st_size)
        return path

    def rounded(self, quant):
        """The reference with a file's weights. test_gguf_mixes.py bounds how far those are from the source's."""
        if quant == "f16":
            return self.reference
        self.whelp("export", self.file(quant), "--format", "hf", "--out", self.scratch / quant)
        return AutoModelForCausalLM.from_pretrained(self.scratch / quant, dtype=torch.float32).eval()

    def piece(self, index):
        token, decoder = self.tokenizer.id_to_token(index), self.tokenizer.decoder
        if isinstance(decoder, decoders.ByteLevel):
            return bytes(BYTE_OF[letter] for letter in token)
        return bytes.fromhex(token[3:5]) if token.startswith("<0x") else token.replace("▁", " ").encode()

    @torch.no_grad()
    def is_greedy(self, model, ids, text, margin):
        """Whether `text` can follow `ids` in tokens that are each within `margin` of transformers' best."""
        if not text:
            return True
        logits = model(torch.tensor([ids])).logits[0, -1]
        near = (logits >= logits.max() - margin).nonzero().flatten().tolist()
        return any(
            text.startswith(self.piece(index))
            and self.is_greedy(model, [*ids, index], text[len(self.piece(index)) :], margin)
            for index in near
        )

    def check_tokens(self, text):
        path = self.scratch / "text.txt"
        path.write_bytes(text.encode())
        ids = llama_cpp("llama-tokenize", "-m", self.file(), "-f", path, "--ids", "--no-escape", "--log-disable")
        assert json.loads(ids) == self.whelp.json("tokenize", self.folder, path)["ids"]
        return json.loads(ids)

    def check_text(self, quant, prompt=PROMPT):
        """Returns what llama.cpp wrote."""
        start = self.tokenizer.encode(prompt).ids
        echo = b"".join(map(self.piece, start))
        # llama-completion prints from another thread, and may exit before a fast model's text is out.
        output = llama_cpp("llama-simple", "-m", self.file(quant), "-n", TOKENS, prompt)
        assert output.startswith(echo)
        theirs = output[len(echo) : -1]
        assert len(theirs) >= TOKENS / 2
        greedy = ("--prompt", prompt, "--temperature", 0, "--max-tokens", TOKENS)
        ours = b"".join(map(self.piece, self.whelp.json("generate", self.folder, *greedy, *DEVICE)["ids"]))
        if theirs != ours:
            assert self.is_greedy(self.reference, start, ours, NEAR_TIE["f16"]), (ours, theirs)
            assert self.is_greedy(self.rounded(quant), start, theirs, NEAR_TIE[quant]), (ours, theirs)
        return theirs


def learned(pre_tokenizer, **options):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizer
    learner.train_from_iterator(
        (text_of(seed, 8) for seed in range(500)), trainers.BpeTrainer(show_progress=False, **options)
    )
    model = json.loads(learner.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [tuple(merge) for merge in model["merges"]]


def byte_level(*before, regex=True, **options):
    """The merges are learned across words, so that a wrong pre-tokenizer gives other ids."""
    whole = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = learned(whole, vocab_size=500, initial_alphabet=pre.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options))
    level = pre.ByteLevel(add_prefix_space=False, use_regex=regex)
    tokenizer.pre_tokenizer = pre.Sequence([*before, level]) if before else level
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def sentence_piece():
    """As one that is converted from SentencePiece has every split of a token as a merge. Ids do not follow ranks."""
    tokens, _ = learned(pre.Metaspace(), vocab_size=200)
    merges = [(t[:cut], t[cut:]) for t in tokens for cut in range(1, len(t)) if {t[:cut], t[cut:]} <= set(tokens)]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *sorted(tokens)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def split_by(pattern, **options):
    return byte_level(pre.Split(Regex(pattern), "isolated"), regex=False, **options)


# Each kind of tokenizer goes with one entry of FAMILIES, and says whether a text starts with <s>. Others get GPT-2's.
TOKENIZERS = {
    "llama": (lambda: byte_level(pre.Digits(individual_digits=True)), False),
    "llama-biased": (sentence_piece, True),
    "llama3": (lambda: split_by(LLAMA3, ignore_merges=True), True),
    "qwen2": (lambda: split_by(QWEN2), False),
}
FACTORS = {"short_factor": [1 + pair / 2 for pair in range(9)], "long_factor": [8.0] * 9}
CHANGES = {
    # With a tied head, a large embedding only repeats its token.
    "granite": {"embedding_multiplier": 0.5},
    "gemma4_text": {"tie_word_embeddings": False},
    # q8_0 takes rows in blocks of 32.
    "qwen3_moe": {"moe_intermediate_size": 32},
    # LongRoPE has a factor for each pair of a head, and its attention factor comes from the longer context.
    "phi4-mini": {"rope_scaling": LONGROPE | FACTORS, "original_max_position_embeddings": 128},
}


@torch.no_grad()
def save_random(kind, folder, **changes):
    """Every weight is large enough to change the text, and the embedding has rows beyond the tokenizer's."""
    new_tokenizer, begins = TOKENIZERS.get(kind, (byte_level, False))
    tokenizer = new_tokenizer()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    roles = {"bos_token_id": tokenizer.token_to_id("<s>"), "eos_token_id": tokenizer.token_to_id("</s>")}
    if begins:
        framing = [("<s>", roles["bos_token_id"])]
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=framing)
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT)
    wrapped.save_pretrained(folder)

    size = tokenizer.get_vocab_size()
    torch.manual_seed(0)
    sizes = {"vocab_size": size + 5, "hidden_size": 96, "max_position_embeddings": 256}
    config = FAMILIES[kind].config(**sizes | roles | CHANGES.get(kind, {}) | changes)
    model = with_layer_scalars(AutoModelForCausalLM.from_config(config)).eval()
    for name, weight in model.named_parameters():
        weight.normal_(mean=float(weight.dim() == 1 and name.endswith("weight")), std=0.15)
    # So that the greedy token is never one of these.
    model.get_output_embeddings().weight[[roles["eos_token_id"], *range(size, size + 5)]] = 0
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("kind", [kind for kind, family in FAMILIES.items() if family.gguf])
def test_random_models(whelp, tmp_path, kind):
    exported = Exported(whelp, tmp_path, tmp_path, save_random(kind, tmp_path))
    exported.check_tokens(TEXT + STRANGE)
    assert len(set(exported.check_text("f16"))) > 8
    exported.check_text("q8_0")
    assert exported.file("q8_0").stat().st_size < 0.75 * exported.file("f16").stat().st_size


@pytest.mark.parametrize("kind", [kind for kind, family in FAMILIES.items() if not family.gguf])
def test_a_model_that_llama_cpp_would_run_differently_is_refused(whelp, tmp_path, kind):
    save_random(kind, tmp_path)
    assert "llama.cpp cannot run" in whelp.refusal("export", tmp_path, "--format", "gguf", "--out", tmp_path / "a.gguf")


def with_every_piece(text, pattern, **options):
    """Any stretch of the text is a token, so each word becomes one, and the ids show where words end."""
    level = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    [(spelled, _)] = level.pre_tokenize_str(text)
    pieces = sorted(
        {spelled[i : i + n] for n in range(2, 10) for i in range(len(spelled) - n + 1)}, key=lambda t: (len(t), t)
    )
    merges = [(piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece))]
    tokens = [*sorted(pre.ByteLevel.alphabet()), *pieces]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options))
    tokenizer.pre_tokenizer = pre.Sequence([pre.Split(Regex(pattern), "isolated"), level])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def save_with(tokenizer, folder):
    tokenizer.add_special_tokens(["<|endoftext|>"])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>").save_pretrained(folder)
    AutoModelForCausalLM.from_config(FAMILIES["llama"].config(vocab_size=tokenizer.get_vocab_size())).save_pretrained(
        folder
    )


def test_each_pattern_is_the_files_own_in_whelp_and_in_llama_cpp(whelp, tmp_path):
    text, splits = "iPhone pH isn't 12345 a/b.\n/ किताब", set()
    for index, pattern in enumerate([LLAMA3, QWEN2, QWEN35, GPT4O, TEKKEN]):
        folder = tmp_path / str(index)
        # llama.cpp's forms of the last two know no marks. ignore_merges changes nothing in these vocabularies.
        own_text = text.removesuffix(" किताब") if pattern in (GPT4O, TEKKEN) else text
        save_with(with_every_piece(own_text, pattern, ignore_merges=pattern == GPT4O), folder)
        exported = Exported(whelp, folder, folder)
        expected = exported.tokenizer.encode(own_text)
        assert exported.check_tokens(own_text) == expected.ids
        splits.add(tuple(expected.tokens))
    assert len(splits) == 5


@pytest.mark.parametrize("pattern", [QWEN2.replace(r"\p{N}|", r"\p{N}{1,2}|"), GPT4O], ids=["unknown", "whole words"])
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(whelp, tmp_path, pattern):
    model = json.loads(with_every_piece("a wolf", pattern, ignore_merges=pattern == GPT4O).to_str())
    model["model"]["vocab"]["moon"] = len(model["model"]["vocab"])  # which no merge gives
    save_with(Tokenizer.from_str(json.dumps(model)), tmp_path)
    assert "other tokens" in whelp.refusal("export", tmp_path, "--format", "gguf", "--out", tmp_path / "a.gguf")


def test_the_tokens_of_phi_3_take_the_white_space_after_them(whelp, tmp_path):
    tokenizer = sentence_piece()
    tokenizer.add_special_tokens(["<unk>", "<s>", "<|endoftext|>"])
    tokenizer.add_special_tokens([AddedToken(text, rstrip=True) for text in ("</s>", "<|user|>", "<|end|>")])
    save_with(tokenizer, tmp_path)
    Exported(whelp, tmp_path, tmp_path).check_tokens("<|user|>\nthe wolf<|end|>\n<|user|>  a moon<|endoftext|>\nand")


@pytest.mark.parametrize("kind", ["gpt2", "llama3"])
def test_an_adapter_is_merged(whelp, tmp_path, kind):
    from peft import LoraConfig, get_peft_model

    base, adapter = tmp_path / "base", tmp_path / "adapter"
    save_random(kind, base)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=kind == "gpt2")
    tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    tuned.save_pretrained(adapter)
    for file in base.glob("tokenizer*"):
        shutil.copy(file, adapter)
    text = Exported(whelp, adapter, tmp_path, tuned).check_text("f16")
    assert text != Exported(whelp, base, base).check_text("f16")


@pytest.mark.parametrize(
    ("preset", "tokenizer"), [("gpt2-tiny", "char"), ("gpt2-tiny", "byte"), ("llama-tiny", "bpe:300")]
)
def test_models_trained_from_scratch(whelp, tmp_path, preset, tokenizer):
    (tmp_path / "train.txt").write_text((PROMPT + text_of(0, 100) + "".join(WORDS)) * 20, encoding="utf-8")
    sizes = ("--layers", 2, "--heads", 2, "--width", 32, "--context", 128, "--batch-size", 4, "--tokenizer", tokenizer)
    recipe = ("--model", preset, "--steps", 100, "--warmup", 10, "--lr", 0.01, "--sample-every", 0)
    whelp("train", tmp_path / "train.txt", "--out", tmp_path / "run", *sizes, *recipe, *DEVICE)
    exported = Exported(whelp, tmp_path / "run", tmp_path)
    exported.check_tokens(TEXT if tokenizer == "char" else TEXT + STRANGE)
    exported.check_text("f16")


def test_distilgpt2(whelp, tmp_path):
    exported = Exported(whelp, downloaded("distilbert/distilgpt2"), tmp_path)
    exported.check_tokens(TEXT + STRANGE)
    for quant in NEAR_TIE:
        exported.check_text(quant, "The history of the printing press begins")
        exported.file(quant).unlink()


def test_smollm2_and_its_chat_template(whelp, tmp_path):
    exported = Exported(whelp, downloaded("HuggingFaceTB/SmolLM2-135M-Instruct"), tmp_path)
    exported.check_tokens(TEXT + STRANGE)
    flags = ("--jinja", "-cnv", "--single-turn", "--special", "--offline", "--temp", 0)
    flags += ("-n", TOKENS, "-c", 256, "-t", 1)
    chat = llama_cpp("llama-completion", "-m", exported.file("q8_0"), *flags, "-p", "What is the capital of France?")
    assert b"<|im_start|>system\nYou are a helpful AI assistant named SmolLM" in chat
    assert b"Paris" in chat
    for quant in NEAR_TIE:
        exported.check_text(quant, "The history of the printing press begins")
        exported.file(quant).unlink()


def test_refusals_leave_files_alone(whelp, tmp_path):
    out = tmp_path / "new folder" / "model.gguf"
    flags = ("--format", "gguf", "--out", out)
    assert "BDH" in whelp.refusal("export", STORED / "bdh-v1", *flags)
    assert "q4_k_m" in whelp.refusal("export", STORED / "model-v1", *flags, "--quant", "q3_k_m")
    assert "--quant" in whelp.refusal("export", STORED / "model-v1", *flags, "--calibrate", __file__)
    assert not out.parent.exists()

    whelp("export", STORED / "model-v1", *flags)
    written = out.read_bytes()
    out.write_bytes(b"mine")
    assert "--force" in whelp.refusal("export", STORED / "model-v1", *flags)
    assert out.read_bytes() == b"mine"
    whelp("export", STORED / "model-v1", *flags, "--force", "--quant", "f16")
    assert out.read_bytes() == written
