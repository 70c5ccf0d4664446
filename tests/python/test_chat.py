"""`whelp chat`, through a pipe and on a terminal."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import time

import pytest
import torch
from conftest import REPOSITORY, offline
from families import BOS, END, EOS, F32, edit, greedy, load, new_model, save_tokenizer

GREEDY = ("--temperature", 0, *F32)
ASCII = [chr(code) for code in range(128)]


def chat_folder(folder, letters):
    """A random Llama with a token for each of these characters, which never ends an answer."""
    new_model("llama", folder)
    vocabulary = {letter: i for i, letter in enumerate(letters)}
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"type": "BPE", "vocab": vocabulary, "merges": []}}))
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}a:{% endif %}"
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    for name in ("config.json", "generation_config.json"):
        edit(folder / name, bos_token_id=None, eos_token_id=None)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_folder(tmp_path_factory.mktemp("chat"), ASCII)


def piped(whelp, folder, lines, *flags, status=0):
    """The answers, and all else that was said."""
    done = whelp("chat", folder, "--json", "--max-tokens", 12, *GREEDY, *flags, input="\n".join(lines), status=status)
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def test_each_answer_is_that_of_transformers_and_reuses_the_cache(whelp, folder):
    questions = ["Who is there?", "Why?", "And then?"]
    answers, _ = piped(whelp, folder, questions, "--system", "Be brief.")
    model, text, held = load(folder), "s:Be brief.", 0
    for question, answer in zip(questions, answers, strict=True):
        text += f"u:{question}a:"
        assert answer["prompt_tokens"] == len(text)
        assert held - 1 <= answer["reused_tokens"] <= held  # the last token of an answer need not have been read
        ids = list(text.encode())
        for token in answer["ids"]:
            logits = model(torch.tensor([ids])).logits[0, -1, : len(ASCII)]
            assert logits[token] >= logits.max() - 1e-3
            ids.append(token)
        text += answer["text"]
        held = len(text)


def test_special_tokens_come_from_the_template_alone(whelp, tmp_path):
    model, tokenizer = new_model("llama", tmp_path), save_tokenizer(tmp_path)
    tokenizer.encode_special_tokens = True
    question, cue = (tokenizer.encode(text, add_special_tokens=False).ids for text in ("user: <|end|>", "assistant: "))
    (answer,), _ = piped(whelp, tmp_path, ["<|end|>"])
    assert answer["ids"] == greedy(model, [BOS, *question, END, *cue], (EOS, END)).tolist()


def test_clear_starts_again_and_exit_leaves(whelp, folder):
    lines = ["one", "", " ", "/clear", "one\r", "/exit", "never read"]
    (first, again), _ = piped(whelp, folder, lines, "--system", "Be brief.")
    assert (again["text"], again["prompt_tokens"]) == (first["text"], first["prompt_tokens"])


def test_a_pipe_gets_the_answers_alone(whelp, folder):
    answers, _ = piped(whelp, folder, ["one", "two"])
    done = whelp("chat", folder, "--max-tokens", 12, *GREEDY, input=b"one\ntwo\n", encoding=None, errors=None)
    assert done.stdout.decode() == "".join(answer["text"] + "\n" for answer in answers)
    assert b">" not in done.stderr


def test_a_refused_message_leaves_no_trace(whelp, folder):
    expected, _ = piped(whelp, folder, ["one", "/usr/bin?"])
    answers, errors = piped(whelp, folder, ["one", "café", "\udcff", "/help", "/usr/bin?"], status=2)
    assert [answer["ids"] for answer in answers] == [answer["ids"] for answer in expected]
    assert re.search("'é'.*UTF-8.*/clear", errors, re.DOTALL)


def test_the_oldest_turns_go_several_at_a_time(whelp, tmp_path):
    edit(chat_folder(tmp_path, ASCII) / "config.json", max_position_embeddings=200)
    answers, errors = piped(whelp, tmp_path, [f"n{number:03}" for number in range(20)], "--system", "Be brief")
    # The system message takes 10 tokens, a question 8 and an answer 12.
    assert [(answer["prompt_tokens"] - 18) / 20 for answer in answers] == [*range(9), *range(4, 9), *range(4, 9), 4]
    assert errors.count("forgets the oldest 5 turns") == 3
    assert all(answer["reused_tokens"] >= 10 for answer in answers[1:])
    assert sum(answer["prompt_tokens"] - answer["reused_tokens"] > 9 for answer in answers[1:]) == 3


def test_a_chat_never_slides_past_its_system_message(whelp, tmp_path):
    edit(chat_folder(tmp_path, ASCII) / "config.json", max_position_embeddings=64)
    lines = ["short", "long " * 30, "x" * 45]
    (_, cut), errors = piped(whelp, tmp_path, lines, "--system", "Be brief", status=2)
    assert (cut["prompt_tokens"], len(cut["ids"]), cut["finish_reason"]) == (59, 5, "length")
    assert re.search("takes 164 tokens.*holds 64.*cut short after 5 tokens", errors, re.DOTALL)
    assert errors.count("forgets the oldest turn") == 1


def test_one_seed_repeats_a_chat_and_clear_takes_another(whelp, folder):
    lines, hot = ["one", "two", "/clear", "one"], ("--temperature", 50)
    answers, _ = piped(whelp, folder, lines, *hot)
    again, _ = piped(whelp, folder, lines[:2], *hot, "--seed", answers[0]["seed"])
    assert [answer["ids"] for answer in again] == [answer["ids"] for answer in answers[:2]]
    assert answers[2]["ids"] != answers[0]["ids"]


def test_what_would_fail_every_turn_is_refused_at_once(whelp, folder):
    assert "cannot chat" in whelp.refusal("chat", REPOSITORY / "tests" / "stored" / "model-v1", *F32)
    assert "'é'" in whelp.refusal("chat", folder, "--system", "café", *F32)
    assert "--top-p" in whelp.refusal("chat", folder, "--top-p", 2, *F32)
    assert "4 MiB" in whelp.refusal("chat", folder, *F32, input="a" * (2**22 + 1))


class Terminal:
    """A chat on its own controlling terminal, so that Ctrl-C is a key."""

    def __init__(self, whelp, *args):
        self.keys, theirs = pty.openpty()
        command = ["setsid", "--ctty", *whelp.command("chat", *args)]
        self.process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=offline(None))
        os.close(theirs)
        self.unread = b""

    def type(self, text):
        os.write(self.keys, text.encode())

    def until(self, pattern):
        """What is shown from here to the end of the pattern."""
        deadline = time.monotonic() + 300
        while not (found := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert select.select([self.keys], [], [], max(deadline - time.monotonic(), 0))[0], self.unread
            self.unread += os.read(self.keys, 65536)
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown.decode(errors="replace")

    def prompt(self):
        return self.until(r"\r\n> \Z")


@pytest.fixture
def terminal(whelp):
    opened = []

    def open_one(*args):
        opened.append(Terminal(whelp, *args))
        opened[-1].prompt()
        return opened[-1]

    yield open_one
    for one in opened:
        one.process.kill()
        one.process.wait()
        os.close(one.keys)


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """Its answers cannot be taken for the prompt."""
    return chat_folder(tmp_path_factory.mktemp("letters"), "abcdefghijklmnopqrstuvwxyz:")


def test_ctrl_c_stops_each_answer_and_not_the_chat(terminal, letters):
    chat = terminal(letters, "--max-tokens", 10**9, *F32)
    for _ in range(2):
        chat.type("go\n")
        chat.until("go\r\n[a-z:]{5}")
        chat.type("\x03")
        chat.prompt()
    chat.type("half a li\x03")
    assert "Ctrl-D" in chat.prompt()
    chat.type("\x04")
    assert chat.process.wait(60) == 0


def test_a_stopped_answer_stays_in_the_chat(terminal, letters):
    chat = terminal(letters, "--max-tokens", 10**9, "--json", *F32)

    def stopped_answer(question):
        chat.type(question + "\n")
        chat.until(question + "\r\n")
        time.sleep(0.3)
        chat.type("\x03")
        return json.loads(re.search("{.*}", chat.prompt()).group())

    # A slow device may have said nothing yet.
    tokens = 0
    for _ in range(200):
        answer = stopped_answer("go")
        tokens += len("u:goa:")
        assert answer["prompt_tokens"] == tokens
        tokens += len(answer["text"])
        if answer["text"]:
            break
    assert answer["text"]
    assert stopped_answer("on")["prompt_tokens"] == tokens + len("u:ona:")
    chat.type("/exit\n")
    assert chat.process.wait(60) == 0


def test_a_terminal_outlives_a_refusal_but_not_sigterm(terminal, letters):
    chat = terminal(letters, "--max-tokens", 5, *F32)
    chat.type("é\n")
    assert "error: " in chat.prompt()
    chat.type("go\n")
    assert re.fullmatch("go\r\n[a-z:]{5}\r\n\r\n> ", chat.prompt())
    chat.process.send_signal(signal.SIGTERM)
    assert chat.process.wait(60) == 130


def test_an_answer_cannot_drive_the_terminal(terminal, tmp_path):
    chat = terminal(chat_folder(tmp_path, "ua:\x1b\x07\x9b\r\x08"), "--max-tokens", 200, "--temperature", 100, *F32)
    chat.type("a\n")
    assert set(chat.prompt().replace("\r\n", "").removesuffix("> ")) == set("ua:␛␇\ufffd␍␈")
