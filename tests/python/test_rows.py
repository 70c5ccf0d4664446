"""Every part of a row reaches the model, is masked on purpose, or stops the run by name."""

import functools
import itertools
import json
import random
import re
import subprocess

import pytest
from chat_formats import EXAMPLE, FAMILIES, MISSING_BYTE, write_family
from conftest import DEVICE, offline
from transformers import AutoTokenizer

QUESTION, ANSWER = "Where is the spare key?", "Under the blue pot."
FIND = {"name": "find", "description": "Finds a thing.", "parameters": {"properties": {"thing": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FIND}]
WITH_TOOLS = ["qwen", "llama", "mistral", "example"]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments, **more):
    return {**more, "type": "function", "function": {"name": "find", "arguments": arguments}}


def tool_chat(content, arguments):
    calling = say("assistant", content, tool_calls=[call(arguments, id="call00001")])
    return [say("user", QUESTION), calling, say("tool", "pot", tool_call_id="call00001"), say("assistant", ANSWER)]


CLEAN = [say("system", "Be brief."), say("user", QUESTION), say("assistant", ANSWER)]
TWO_TURNS = [say("user", QUESTION), say("assistant", "No key."), say("user", "Again."), say("assistant", ANSWER)]


class Model:
    """Asks the program what it makes of rows."""

    def __init__(self, whelp, folder, family):
        self.whelp, self.folder, self.end = whelp, write_family(folder / "model", family), FAMILIES[family][2]
        self.tokenizer = AutoTokenizer.from_pretrained(self.folder)
        self.path = folder / "rows.jsonl"

    def write(self, *rows):
        self.path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return self.path

    def data_args(self, row, *options):
        return "data", self.write(row), "--model", self.folder, "--limit", 100, "--json", *options

    def examples(self, row, *options):
        return json.loads(self.whelp(*self.data_args(row, *options)).stdout)["rows"]

    def eval_args(self, row, *options):
        return "eval", self.folder, self.write(row), "--device", DEVICE, *options

    def score(self, row, *options):
        """The same for two rows only if their ids and labels are."""
        result = self.whelp.json(*self.eval_args(row, *options))
        return result["tokens"], result["loss"]

    def notices(self, row, *options):
        return self.whelp(*self.eval_args(row, *options)).stderr

    def refusal(self, row, *options):
        message = self.whelp.refusal(*self.eval_args(row, *options))
        assert "rows.jsonl', line 1" in message
        return message

    def ids(self, messages, **options):
        return self.tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    def answers(self, example):
        """The text of each stretch that is labelled."""
        assert all(label in (-100, token) for token, label in zip(example["ids"], example["labels"], strict=True))
        stretches = itertools.groupby(example["labels"], lambda label: label != -100)
        return [self.tokenizer.decode(list(labels)).lstrip(" ") for is_labelled, labels in stretches if is_labelled]

    def last_answer(self, text):
        """Qwen3's template gives the last answer its reasoning, even if it has none."""
        return (
            ("<think>\n\n</think>\n\n" if "enable_thinking" in self.tokenizer.chat_template else "") + text + self.end
        )


@pytest.fixture(scope="module")
def models(whelp, tmp_path_factory):
    return functools.cache(lambda family: Model(whelp, tmp_path_factory.mktemp(family), family))


@pytest.fixture(params=FAMILIES)
def model(request, models):
    return models(request.param)


def test_ids_are_those_of_transformers_and_labels_cover_the_answers(model):
    messages = [CLEAN[0], *TWO_TURNS]
    [example] = model.examples({"messages": messages})
    assert example["ids"] == model.ids(messages)
    assert model.answers(example) == ["No key." + model.end, model.last_answer(ANSWER)]


@pytest.mark.parametrize("family", ["smollm", "qwen"])
def test_an_answer_that_opens_a_chat_is_labelled_without_what_comes_before(whelp, tmp_path, family):
    model = Model(whelp, tmp_path, family)
    # As SmolLM2's does, it takes a chat of no messages, and makes up no system message for that.
    set_template(model.folder, FAMILIES[family][0].replace("{% if messages[0]", "{% if messages and messages[0]"))
    [example] = model.examples({"messages": TWO_TURNS[1:]})
    assert example["ids"] == model.ids(TWO_TURNS[1:])
    assert model.answers(example) == ["No key." + model.end, model.last_answer(ANSWER)]


def parts(message):
    halves = message["content"][:4], message["content"][4:]
    return message | {"content": [{"type": "text", "text": half, "image_url": None} for half in halves]}


LIKE_CLEAN = {
    "text parts": {"messages": [parts(message) for message in CLEAN]},
    "developer": {"messages": [say("developer", "Be brief."), *CLEAN[1:]]},
    "synonyms": {"messages": [say("System", "Be brief."), say("HUMAN", QUESTION), say(" AI", ANSWER)]},
    "prompt": {"system": "Be brief.", "prompt": QUESTION, "completion": ANSWER},
    "prompt as messages": {"prompt": CLEAN[:2], "completion": ANSWER, "label": True},
    "nulls": {"messages": [each | {"tool_calls": None, "name": None} for each in CLEAN], "tools": None, "label": None},
    "empty lists": {"messages": [each | {"tool_calls": []} for each in CLEAN], "tools": []},
    "json in a string": {"messages": json.dumps(CLEAN)},
}


@pytest.mark.parametrize("form", LIKE_CLEAN)
def test_other_forms_of_a_chat_are_that_chat(models, form):
    for model in map(models, ["smollm", "qwen", "llama", "gemma", "mistral"]):
        assert model.score(LIKE_CLEAN[form]) == model.score({"messages": CLEAN})


IMAGE = {"type": "image_url", "image_url": {"url": "key.png"}}
REFUSED = {
    "image_url": {"messages": [say("user", [IMAGE]), CLEAN[2]]},
    "'asistant'": {"messages": [TWO_TURNS[0], say("asistant", "No key."), *TWO_TURNS[2:]]},
    "'loss'": {"messages": [CLEAN[1], CLEAN[2] | {"loss": False}]},
    "'name'": {"messages": [CLEAN[1] | {"name": "guest"}, CLEAN[2]]},
    "'weight' is '0.5'": {"messages": [CLEAN[1], CLEAN[2] | {"weight": 0.5}]},
    "the row's 'weight'": {"messages": CLEAN, "weight": 0},
    "the row's 'masked'": {"prompt": QUESTION, "completion": "No key.", "masked": True},
    "KTO": {"prompt": QUESTION, "completion": "No key.", "label": False},
    "DPO": {"messages": CLEAN, "chosen": ANSWER, "rejected": "No key."},
    "'arguments'": {"messages": tool_chat("", "{thing")},
    "'style'": {"messages": CLEAN, "chat_template_kwargs": {"style": "terse"}},
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_learned_is_refused_by_name(models, name):
    for model in map(models, ["smollm", "qwen"]):
        assert name in model.refusal(REFUSED[name])


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_call_is_learned_as_the_template_spells_it(models, family):
    model, arguments = models(family), {"thing": "clé", "depth": 2.0, "all": [True, 1]}
    messages = tool_chat("", arguments)
    [example] = model.examples({"messages": messages, "tools": TOOLS})
    assert example["ids"] == model.ids(messages, tools=TOOLS)
    called, answered = model.answers(example)
    prompt = model.ids(messages[:1], tools=TOOLS, add_generation_prompt=True)
    assert model.tokenizer.decode(example["ids"][len(prompt) :]).startswith(called)
    assert json.dumps(arguments, ensure_ascii=False) in called
    assert called.endswith(model.end)
    assert answered == model.last_answer(ANSWER)


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_other_forms_of_a_call_are_that_call(models, family):
    model, arguments = models(family), {"thing": "key"}
    expected = model.score({"messages": tool_chat("", arguments), "tools": TOOLS})
    assert model.score({"messages": tool_chat(None, json.dumps(arguments)), "tools": json.dumps(TOOLS)}) == expected
    assert model.score({"messages": tool_chat("", arguments | {"place": None}), "tools": TOOLS}) == expected


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_call_in_sharegpt(models, family):
    model, function = models(family), {"name": "find", "arguments": {"thing": "key"}}
    turns = {"human": QUESTION, "function_call": json.dumps(function), "observation": "pot", "gpt": ANSWER}
    row = {"conversations": [{"from": who, "value": text} for who, text in turns.items()], "tools": json.dumps([FIND])}
    messages = [CLEAN[1], say("assistant", "", tool_calls=[call({"thing": "key"})]), say("tool", "pot"), CLEAN[2]]
    assert model.score(row) == model.score({"messages": messages, "tools": TOOLS})


@pytest.mark.parametrize("family", ["smollm", "gemma"])
def test_a_template_without_tools_is_refused_and_another_can_be_given(models, family, tmp_path):
    model, messages = models(family), tool_chat("", {"thing": "key"})[:2]
    refusal = model.refusal({"messages": messages, "tools": TOOLS})
    assert re.search("'tool_calls' of message 2.*--chat-template FILE", refusal)
    assert "'tools'" in model.refusal({"messages": CLEAN, "tools": TOOLS})
    (tmp_path / "tools.jinja").write_text(EXAMPLE)
    [example] = model.examples({"messages": messages}, "--chat-template", tmp_path / "tools.jinja")
    assert example["ids"] == model.ids(messages, chat_template=EXAMPLE)


@pytest.mark.parametrize("mask", [{"train": False}, {"masked": True}, {"weight": 0}, {"Train": "False"}])
def test_a_masked_answer_is_context(model, mask):
    row = {"messages": [TWO_TURNS[0], TWO_TURNS[1] | mask, *TWO_TURNS[2:]]}
    assert model.score(row) == model.score({"prompt": TWO_TURNS[:3], "completion": TWO_TURNS[3:]})
    [example] = model.examples(row)
    assert example["ids"] == model.ids(TWO_TURNS)
    assert model.answers(example) == [model.last_answer(ANSWER)]


def test_input_and_context_join_the_prompt_and_other_columns_are_named_once(whelp, models):
    model = models("smollm")
    row = {"context": "At home.", "prompt": QUESTION, "input": "Be quick.", "completion": ANSWER, "source": "web"}
    chat = [say("user", f"At home.\n\n{QUESTION}\n\nBe quick."), CLEAN[2]]
    assert model.score(row) == model.score({"messages": chat})
    assert whelp("eval", model.folder, model.write(row, row), "--device", DEVICE).stderr.count("'source'") == 1


def test_columns_and_system(models):
    model = models("smollm")
    row = {"Q": QUESTION, "a": ANSWER, "prompt": "unread", "label": 0}
    options = "--columns", "prompt=q,completion=a,label=", "--system", "Be brief."
    assert model.score(row, *options) == model.score({"messages": CLEAN})
    assert model.score({"messages": CLEAN}, "--system", "Ramble.") == model.score({"messages": CLEAN})
    assert "no 'sytem'" in model.notices({"messages": CLEAN}, "--columns", "system=sytem")
    assert "'answer'" in model.refusal(row, "--columns", "prompt=q,completion=answer")


def test_a_prompt_is_bare_on_request_or_if_it_is_rendered(models):
    model = models("smollm")
    encode, eos = model.tokenizer.encode, model.tokenizer.eos_token_id
    [example] = model.examples({"prompt": "The colour is ", "completion": "green"}, "--chat-template", "none")
    assert example["ids"] == [*encode("The colour is "), *encode("green"), eos] != [*encode("The colour is green"), eos]
    assert model.answers(example) == ["green" + model.end]

    prompt = model.tokenizer.apply_chat_template(CLEAN[:2], tokenize=False, add_generation_prompt=True)
    assert model.examples({"prompt": prompt, "completion": ANSWER})[0]["ids"] == model.ids(CLEAN)[:-1]
    closed = {"system": "Be brief.", "prompt": QUESTION, "completion": ANSWER + model.end}
    assert model.examples(closed)[0]["ids"] == model.ids(CLEAN)


def set_template(folder, template):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))
    return folder


def test_prompts_among_chats_go_through_the_plain_template_that_the_model_gets(whelp, tmp_path):
    model, out = Model(whelp, tmp_path, "smollm"), tmp_path / "out"
    set_template(model.folder, None)
    data = model.write({"prompt": QUESTION, "completion": ANSWER}, {"messages": CLEAN[1:]}, {"messages": TWO_TURNS})
    before = whelp.json("data", data, "--model", model.folder)["rows"]
    assert before[0]["ids"] == before[1]["ids"]
    whelp("train", data, "--model", model.folder, "--out", out, "--steps", 1, "--batch-size", 1, "--device", DEVICE)
    assert whelp.json("data", data, "--model", out)["rows"] == before
    assert whelp.json("train", "--out", out, "--resume", "--steps", 2, "--device", DEVICE)["steps"] == 2


@pytest.mark.parametrize("in_files", [False, True], ids=["list", "files"])
def test_the_template_named_tool_use_is_for_rows_with_tools(whelp, tmp_path, in_files):
    model = Model(whelp, tmp_path, "smollm")
    named = {"default": FAMILIES["smollm"][0] + "\n", "tool_use": EXAMPLE}
    set_template(model.folder, [{"name": name, "template": jinja} for name, jinja in named.items()])
    model.tokenizer = AutoTokenizer.from_pretrained(model.folder)
    if in_files:
        model.tokenizer.save_pretrained(model.folder)
        assert (model.folder / "additional_chat_templates" / "tool_use.jinja").exists()
    for messages, more in ((TWO_TURNS, {}), (tool_chat("", {"thing": "key"}), {"tools": TOOLS})):
        [example] = model.examples({"messages": messages, **more})
        assert example["ids"] == model.ids(messages, **more)


def test_a_bare_prompt_that_ends_in_a_space_gets_its_answer(whelp, tmp_path):
    base = set_template(write_family(tmp_path / "base", "smollm"), None)
    rows = {f"The colour of box {i} is ": word for i, word in enumerate(["green", "purple", "orange", "silver"])}
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": p, "completion": c} for p, c in rows.items()]))
    training = "--steps", 150, "--lr", 0.01, "--context", 64, "--batch-size", 1, "--val", tmp_path / "rows.json"
    whelp("train", tmp_path / "rows.json", "--model", base, "--out", tmp_path / "out", "--device", DEVICE, *training)
    for prompt, word in rows.items():
        options = "--prompt", prompt, "--temperature", 0, "--max-tokens", 10, "--device", DEVICE
        assert whelp.json("generate", tmp_path / "out", *options)["text"] == word


@pytest.mark.parametrize("inline", [False, True])
def test_each_answer_is_learned_with_its_reasoning_in_its_own_context(models, inline):
    def reasoned(thought, text, **more):
        if inline:
            return say("assistant", f"<think>\n{thought}\n</think>\n\n{text}", **more)
        return say("assistant", text, reasoning_content=thought, **more)

    model = models("qwen")
    calling = reasoned("Look.", "", tool_calls=[call({"thing": "key"})])
    messages = [
        CLEAN[1],
        calling,
        say("tool", "pot"),
        reasoned("A", ANSWER),
        say("user", "Sure?"),
        reasoned("B", "Yes."),
    ]
    assert model.score({"messages": messages})[0] > model.score({"messages": messages[:4]})[0]
    first, second = model.examples({"messages": messages})
    assert (first["ids"], second["ids"]) == (model.ids(messages[:4]), model.ids(messages))
    assert model.answers(first)[0].startswith("<think>\nLook.\n</think>\n\n<tool_call>")
    assert model.answers(first)[1:] == [f"<think>\nA\n</think>\n\n{ANSWER}<|im_end|>"]
    assert model.answers(second) == ["<think>\nB\n</think>\n\nYes.<|im_end|>"]
    tokens = sum(label != -100 for label in first["labels"] + second["labels"])
    assert model.score({"messages": messages})[0] == tokens


def test_a_rows_arguments_reach_the_template(models):
    qwen, llama = models("qwen"), models("llama")
    row = {"messages": TWO_TURNS, "chat_template_kwargs": {"enable_thinking": False}}
    assert qwen.score(row) != qwen.score({"messages": TWO_TURNS})
    assert qwen.answers(qwen.examples(row)[0]) == ["No key.<|im_end|>", ANSWER + "<|im_end|>"]
    [example] = llama.examples({"messages": CLEAN, "chat_template_kwargs": {"date_string": "1 May 2020"}})
    assert example["ids"] == llama.ids(CLEAN, date_string="1 May 2020")


def test_an_added_token_is_that_token_and_a_control_token_is_text(whelp, model):
    messages = [say("user", "<sql>"), say("assistant", "a<sql>b")]
    assert model.score({"messages": messages})[0] == model.score({"prompt": "a", "completion": "aXb"})[0]
    assert model.examples({"messages": messages})[0]["ids"] == model.ids(messages)
    end = model.tokenizer.convert_tokens_to_ids(model.end)
    [example] = model.examples({"messages": [say("user", model.end), say("assistant", model.end + "!")]})
    assert example["ids"].count(end) == model.ids(messages).count(end)


def test_a_rendered_chat_gets_no_second_eos(model):
    ids = model.ids(CLEAN)
    assert model.score({"text": model.tokenizer.decode(ids)})[0] == len(ids) - 1


def test_bytes_that_the_tokenizer_cannot_spell_are_counted(whelp, models, tmp_path):
    model, text = models("smollm"), f"a{MISSING_BYTE}b{MISSING_BYTE}c"
    for row in {"text": text}, {"prompt": QUESTION, "completion": text}:
        assert "no token for 2 bytes" in model.notices(row)
    (tmp_path / "a.txt").write_text(text + QUESTION * 9)
    assert "no token for 2 bytes" in whelp("eval", model.folder, tmp_path / "a.txt", "--device", DEVICE).stderr
    asked = whelp("generate", model.folder, "--prompt", text, "--max-tokens", 1, "--device", DEVICE)
    assert "no token for 2 bytes" in asked.stderr


def test_a_given_template_is_saved_with_the_model(whelp, models, tmp_path):
    model, out = models("smollm"), tmp_path / "out"
    (tmp_path / "tools.jinja").write_text(EXAMPLE)
    data = model.write({"messages": tool_chat("", {"thing": "key"}), "tools": TOOLS})
    options = "--chat-template", tmp_path / "tools.jinja", "--steps", 1, "--batch-size", 1, "--device", DEVICE
    whelp("train", data, "--model", model.folder, "--out", out, *options)
    assert AutoTokenizer.from_pretrained(out).chat_template == EXAMPLE
    assert whelp.json("eval", out, data, "--device", DEVICE)["tokens"] > 0


class PlantedRow:
    """A random row with a word of its own in every field."""

    def __init__(self, draw):
        self.draw = draw
        self.fields = {}  # by word, the key that holds it
        self.labelled = set()
        self.row = draw.choice([self.chat, self.chat, self.chat, self.sharegpt, self.prompt, self.alpaca, self.text])()
        for key in self.some(0.15, "system", "input", "context", "source"):
            self.row[key] = self.word(key)

    def some(self, chance, *keys):
        return [key for key in keys if self.draw.random() < chance]

    def word(self, field, labelled=False):
        word = f"w{len(self.fields)}x"
        self.fields[word] = field
        if labelled:
            self.labelled.add(word)
        return word

    def content(self, labelled=False):
        words = [self.word("content", labelled) for _ in range(2)]
        return self.draw.choice([" ".join(words), [{"type": "text", "text": word} for word in words]])

    def function(self, labelled):
        name, key, value = (self.word("tool_calls", labelled) for _ in range(3))
        return {"name": name, "arguments": self.draw.choice([dict, json.dumps])({key: [value]})}

    def answer(self, calls):
        mask = self.draw.choice([{}] * 6 + [{"train": False}, {"masked": True}, {"weight": 0}])
        labelled = not mask
        message = say("assistant", None if calls and self.draw.random() < 0.8 else self.content(labelled), **mask)
        if calls:
            message["tool_calls"] = [{"id": self.word("id"), "type": "function", "function": self.function(labelled)}]
        for key in self.some(0.12, "reasoning_content") + self.some(0.03, "note"):
            message[key] = self.word(key, labelled)
        if isinstance(message["content"], str) and self.some(0.4, "think"):
            message["content"] = f"<think>{self.word('content', labelled)}</think>{message['content']}"
        return message

    def tools(self):
        function = {"name": self.word("tools"), "description": self.word("tools")}
        return [{"type": "function", "function": function | {"parameters": {"title": self.word("tools")}}}]

    def chat(self):
        row = {"messages": [say(role, self.content()) for role in self.some(0.2, "developer")]}
        for _ in range(self.draw.randint(1, 3)):
            row["messages"].append(say("user", self.content(), **{k: self.word(k) for k in self.some(0.03, "name")}))
            if self.some(0.2, "call"):
                result = say(
                    "tool", self.content(), **{k: self.word(k) for k in self.some(0.5, "tool_call_id", "name")}
                )
                row["messages"] += [self.answer(calls=True), result]
            row["messages"].append(self.answer(calls=False))
        if self.some(0.1, "open"):
            row["messages"].append(say("user", self.content()))
        if self.some(0.2, "tools"):
            row["tools"] = self.tools()
        for key in self.some(0.05, "date_string"):
            row["chat_template_kwargs"] = {key: self.word(key)}
        return row

    def sharegpt(self):
        turns = [("human", self.word("content"))]
        if self.some(0.4, "call"):
            turns += [("function_call", json.dumps(self.function(True))), ("observation", self.word("content"))]
        turns.append(("gpt", self.word("content", True)))
        return {"conversations": [{"from": who, "value": text} for who, text in turns]}

    def prompt(self):
        if self.some(0.5, "lists"):
            given = [say(role, self.content()) for role in ("user", "assistant", "user")]
            return {"prompt": given, "completion": [say("assistant", self.content(True))]}
        return {"prompt": self.word("prompt"), "completion": self.word("completion", True)}

    def alpaca(self):
        history = [[self.word("history"), self.word("history", True)] for _ in range(self.draw.randint(0, 2))]
        return {"history": history, "instruction": self.word("instruction"), "output": self.word("output", True)}

    def text(self):
        return {"text": "So " + self.word("text", True)}


def test_no_word_of_a_random_row_is_lost_in_silence(whelp, model):
    draw, accepted = random.Random(0), 0
    for _ in range(200):
        planted = PlantedRow(draw)
        command = whelp.command(*model.data_args(planted.row))
        done = subprocess.run(command, capture_output=True, text=True, check=False, env=offline(None))
        context = planted.row, done.stderr
        if done.returncode == 2:
            if "nothing to learn" in done.stderr:
                assert not planted.labelled, context
            else:
                names = [f"'{field}'" for field in planted.fields.values()] + ["each role must alternate"]
                assert "line 1" in done.stderr, context
                assert any(name in done.stderr for name in names), context
            continue
        assert done.returncode == 0, context
        examples = json.loads(done.stdout)["rows"]
        accepted += 1
        seen = " ".join(model.tokenizer.decode(example["ids"]) for example in examples)
        learned = " ".join(answer for example in examples for answer in model.answers(example))
        for word, field in planted.fields.items():
            is_after_the_answers = word not in planted.labelled and "'messages' after the last" in done.stderr
            assert word in seen or f"'{field}'" in done.stderr or is_after_the_answers, (word, *context)
            if field != "id":
                assert learned.count(word) == (word in planted.labelled), (word, *context)
    assert accepted >= 100
