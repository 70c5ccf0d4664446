"""`whelp tokenize` against Hugging Face's tokenizers, family by family."""

import json
import random
import struct
from pathlib import Path

import pytest
from downloading import TOKENIZER, downloaded
from split_patterns import GPT4O, LLAMA3, QWEN2, QWEN35, TEKKEN
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
]
ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("</s>", special=True, normalized=True),
    AddedToken("<|im_end|>", special=True, normalized=False),
    AddedToken("<|im", normalized=False),
    AddedToken("<left>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("solo", single_word=True, normalized=False),
    AddedToken("café wolf", normalized=True),
]
WORDS = """
the wolf moon river cafe\u0301 café Führer 猫 日本語 한국어 \u1112\u1161\u11ab привет שלום क़ि 🐕 👩\u200d👧 ▁ ▁▁
's 'S 'ſ 't 're 'RE 've 'm 'll 'Ll 'd ' '' 0 12 345 6789 ½ ٣ Ⅷ . , !? ... - _ = < > <0x41> 。
"""
FRAGMENTS = [
    *WORDS.split(),
    *[" "] * 24,
    *["  ", "    ", "\n", "\n\n", "\r\n", "\r", "\t", "\v", "\x00", "\x1c", "\x85", "\xa0", "\u180e", "\u2000"],
    *["\u2028", "\u3000", "\ufeff", "\u0301", "\u0323", "\u0338", "\u0958", "\u212b", "\u11a7", "\u11a8", "가", "ⓐ"],
    *(token.content for token in ADDED),
    "<|endoftext|>",
]


def random_text(seed, pieces):
    """Fragments that the patterns tell apart, among characters from all of Unicode, assigned or not."""
    draw = random.Random(seed)

    def piece():
        if draw.random() < 0.9:
            return draw.choice(FRAGMENTS)
        code = draw.randrange(draw.choice([0x80, 0x400, 0x3000, 0x20000, 0x110000]))
        return "" if 0xD800 <= code < 0xE000 else chr(code)

    return "".join(piece() for _ in range(pieces))


def byte_level(*before, normalizer=None, prefix=False, regex=True, **model):
    level = pre.ByteLevel(add_prefix_space=prefix, use_regex=regex)
    return {"pre_tokenizer": pre.Sequence([*before, level]) if before else level, "normalizer": normalizer, **model}


def split(pattern, behavior="isolated", invert=False):
    return pre.Split(Regex(pattern), behavior, invert)


def sentence_piece(**parts):
    return {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True, **parts}


LEGACY = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
FAMILIES = {
    "gpt2": byte_level(),
    "prefix space": byte_level(prefix=True),
    "no pattern": byte_level(regex=False),
    "smollm2": byte_level(pre.Digits(individual_digits=True)),
    "runs of digits": byte_level(pre.Digits(individual_digits=False)),
    "llama3": byte_level(split(LLAMA3), regex=False, ignore_merges=True),
    "qwen2": byte_level(split(QWEN2), regex=False, normalizer=normalizers.NFC()),
    "olmo2": byte_level(split(LLAMA3, "removed", invert=True), regex=False),
    "gpt-4o": byte_level(split(GPT4O), regex=False, ignore_merges=True),
    "qwen3.5": byte_level(split(QWEN35), regex=False, normalizer=normalizers.NFC()),
    "tekken": byte_level(split(TEKKEN), regex=False, ignore_merges=True),
    "deepseek": byte_level(*map(split, DEEPSEEK), regex=False, normalizer=normalizers.NFC()),
    "words that span spaces": byte_level(split(r"\S+(?: \S+){,3}|\s"), pre.Digits(individual_digits=True)),
    "gemma": sentence_piece(
        normalizer=normalizers.Replace(" ", "▁"), pre_tokenizer=pre.Split(" ", "merged_with_previous"), across=True
    ),
    "missing bytes": byte_level(lacking=True),
    "missing bytes, unk": byte_level(lacking=True, unk_token="<unk>"),
    "llama2 legacy": sentence_piece(normalizer=LEGACY),
    "llama2 first": sentence_piece(pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False)),
    "llama2 always": sentence_piece(pre_tokenizer=pre.Metaspace(prepend_scheme="always", split=False), across=True),
    "metaspace split": sentence_piece(pre_tokenizer=pre.Metaspace(prepend_scheme="never"), across=True),
    "missing fallback": sentence_piece(normalizer=LEGACY, lacking=True),
    "no fallback": sentence_piece(normalizer=LEGACY, byte_fallback=False, fuse_unk=False),
}


def build(*, normalizer=None, pre_tokenizer=None, lacking=False, across=False, **options):
    """Byte-level merges are learned with no pattern, so that a word that ends in the wrong place changes the ids."""
    spaced = "byte_fallback" in options
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = (
        pre.Metaspace(split=not across) if spaced else pre.ByteLevel(add_prefix_space=False, use_regex=False)
    )
    alphabet = {"limit_alphabet": 90} if spaced else {"initial_alphabet": pre.ByteLevel.alphabet()}
    trainer = trainers.BpeTrainer(vocab_size=1500, show_progress=False, special_tokens=["<unk>", "<s>"], **alphabet)
    learner.train_from_iterator((random_text(seed, 20) for seed in range(1000)), trainer)
    model = json.loads(learner.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get) + [f"<0x{byte:02X}>" for byte in range(256 * spaced)]
    merges = [tuple(merge) for merge in model["merges"]]
    if lacking:
        tokens = [token for token in tokens if not any(gone in token for gone in ("ð", "Ā", "q", "<0xF0>"))]
        merges = [merge for merge in merges if "".join(merge) in set(tokens)]
    if options.get("ignore_merges"):
        merges = merges[:300]

    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps) if spaced else decoders.ByteLevel()
    tokenizer.add_tokens(ADDED)
    framing = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.post_processor = framing if spaced else processors.Sequence([processors.ByteLevel(), framing])
    return tokenizer


def saved(tokenizer, folder):
    """As Hugging Face reads it back."""
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture
def agrees(whelp, tmp_path):
    def check(folder, text, expected, *flags):
        (tmp_path / "text é.txt").write_bytes(text.encode())
        ids = whelp.json("tokenize", folder, tmp_path / "text é.txt", *flags)["ids"]
        first = next((i for i, pair in enumerate(zip(ids, expected, strict=False)) if pair[0] != pair[1]), len(ids))
        near = slice(max(first - 5, 0), first + 5)
        assert (len(ids), ids[near]) == (len(expected), expected[near]), f"at token {first}"

    return check


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_equal_hugging_faces(agrees, tmp_path, family):
    oracle = saved(build(**FAMILIES[family]), tmp_path)
    text = random_text(family, 70_000)  # long enough to be cut into parts
    agrees(tmp_path, text, oracle.encode(text).ids)
    for start in ["", " ", "a", " a", "▁a", "<s>a", "</s> a", "a <both>  a\n ", "\u0301"]:
        agrees(tmp_path, start, oracle.encode(start).ids)
    oracle.encode_special_tokens = True
    text = text[:20_000]
    agrees(tmp_path, text, oracle.encode(text, add_special_tokens=False).ids, "--split-special-tokens", "--bare")


# Where Oniguruma and PCRE2 differ, and each behavior.
SPLITS = [
    split(r"\w+|[^\w\s]+"),
    split(r"\p{Han}+|[\p{L}&&[^\p{Han}]]{2}?\d|\p{N}{1,2}+|[[:punct:]]\h"),
    split(r" ?[^(\s|[.,!?…。，、।۔،])]+"),
    split(r"^\S|\S$|\b\u732b|(?i)(r)e.\1|wolf", "merged_with_next"),
    split(r"\s*", "merged_with_previous"),
    split(r"[aeiou]|(?<=')\p{Upper}", "contiguous", invert=True),
    split(r"\s+", "removed"),
    pre.Split("...", "merged_with_next", invert=True),
]


def test_any_pattern_splits_alike(agrees, tmp_path):
    tokenizer = build(**FAMILIES["no pattern"])
    text = random_text(0, 10_000)
    for step in SPLITS:
        tokenizer.pre_tokenizer = byte_level(step, regex=False)["pre_tokenizer"]
        agrees(tmp_path, text, saved(tokenizer, tmp_path).encode(text).ids)


@pytest.mark.parametrize("family", ["qwen2", "deepseek"])
def test_every_character_is_classed_and_composed_alike(agrees, tmp_path, family):
    oracle = saved(build(**FAMILIES[family]), tmp_path)
    characters = (chr(code) for code in range(0x20000) if not 0xD800 <= code < 0xE000)
    text = "".join(f".{character}\u0323.'s" for character in characters)
    agrees(tmp_path, text, oracle.encode(text).ids)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_published_tokenizers(agrees, name):
    folder = downloaded(name, TOKENIZER)
    text = random_text(name, 70_000) + Path(__file__).read_text(encoding="utf-8")
    agrees(folder, text, Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids)


@pytest.mark.parametrize(("family", "kind"), [("gpt2", "GPT2Tokenizer"), ("qwen2", "Qwen2Tokenizer")])
def test_vocab_json_with_merges_txt(agrees, tmp_path, family, kind):
    from transformers import AutoTokenizer

    build(**FAMILIES[family]).model.save(str(tmp_path))
    config = {"tokenizer_class": kind, "additional_special_tokens": ["<|im_end|>"]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    text = random_text(kind, 5000)
    agrees(tmp_path, text, AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"])


@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_vocab_json_without_a_class_goes_by_the_family(agrees, tmp_path, family):
    from transformers import AutoTokenizer

    build(**FAMILIES[family]).model.save(str(tmp_path))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": family}))
    text = random_text(family, 2000)
    agrees(tmp_path, text, AutoTokenizer.from_pretrained(tmp_path)(text)["input_ids"])


def test_transformers_agrees_with_a_learned_vocabulary(agrees):
    """The C++ tests hold what whelp learns and saves to these files."""
    from transformers import AutoTokenizer

    folder = Path(__file__).resolve().parents[1] / "stored" / "learned-bpe"
    oracle = AutoTokenizer.from_pretrained(folder)
    text = random_text(0, 5000)
    ids = oracle(text)["input_ids"]
    agrees(folder, text, ids)
    assert oracle.decode(ids) == text
    assert (oracle.eos_token, oracle.eos_token_id, len(oracle)) == ("<|endoftext|>", 269, 270)


def test_merges_as_strings(agrees, tmp_path):
    oracle = saved(build(**FAMILIES["gpt2"]), tmp_path)
    file = json.loads(oracle.to_str())
    file["model"]["merges"] = [" ".join(pair) for pair in file["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(file))
    text = random_text(0, 5000)
    agrees(tmp_path, text, oracle.encode(text).ids)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer")
    saved(build(**FAMILIES["llama2 legacy"]), path)
    return path


def test_a_token_file_holds_the_ids_of_a_text_of_several_blocks(whelp, folder, tmp_path):
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    sentence, copies = "the wolf café\nriver 猫 moon", 600_000
    once = oracle.encode(sentence, add_special_tokens=False).ids
    assert oracle.encode(f"{sentence} {sentence}").ids == [1, *once, *once]

    out = tmp_path / "tokens.bin"
    count = 1 + len(once) * copies
    result = whelp.json("tokenize", folder, "-", "--out", out, input=" ".join([sentence] * copies))
    assert result == {"path": str(out), "tokens": count}
    header = struct.pack("<3i", 20240520, 1, count).ljust(1004, b"\0") + b"whelp-v1"
    written = out.read_bytes()
    assert written.startswith(header + struct.pack("<I", oracle.get_vocab_size()))
    same = written[1024:] == struct.pack("<H", 1) + struct.pack(f"<{len(once)}H", *once) * copies
    assert same
    assert [path.name for path in tmp_path.iterdir()] == ["tokens.bin"]


def test_nothing_is_overwritten(whelp, folder, tmp_path):
    text, out = tmp_path / "text.txt", tmp_path / "tokens.bin"
    text.write_bytes(b"wolf")
    out.write_bytes(b"mine")
    assert "--force" in whelp.refusal("tokenize", folder, text, "--out", out)
    assert "the text itself" in whelp.refusal("tokenize", folder, text, "--out", text, "--force")
    text.write_bytes(b"wolf " * 40_000 + b"caf\xe9 " + b"moon " * 40_000 + b"\xff")
    message = whelp.refusal("tokenize", folder, text, "--out", out, "--force")
    assert all(part in message for part in ["text.txt", "byte 200003", "0xE9", "UTF-8"])
    assert out.read_bytes() == b"mine"
    assert len(list(tmp_path.iterdir())) == 2


def test_bytes_are_taken_as_they_are(whelp, agrees, folder):
    text = "\ufeffthe wolf\r\n"
    ids = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    agrees(folder, text, ids)
    assert whelp("tokenize", folder, "-", input=text).stdout == " ".join(map(str, ids)) + "\n"


def test_other_kinds_are_refused_by_name(whelp, verse, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(b"\n")
    assert "tokenizer.model" in whelp.refusal("tokenize", tmp_path, verse)
    saved(Tokenizer(models.Unigram()), tmp_path)
    assert "Unigram" in whelp.refusal("tokenize", tmp_path, verse)
