"""`whelp serve` through OpenAI's own client, with transformers as the oracle."""

import json

import openai
import pytest
import torch
import transformers
from conftest import REPOSITORY
from families import BOS, END, EOS, F32, new_model
from serving import error_of, serve

PROMPT = "a wolf in a café"
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
ENDLESS = {"model": "tiny", "extra_body": {"ignore_eos": True}}
GREEDY = ENDLESS | {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served") / "tiny"


@pytest.fixture(scope="module")
def oracle(folder):
    return new_model("llama", folder), transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def server(folder, oracle):
    with serve(folder, *F32, "--context", 128, "--batch-size", 2) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def log_probabilities(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def greedy(model, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(log_probabilities(model, ids)[-1, : END + 1].argmax()))
    return ids[-count:]


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").owned_by == "whelp"
    with pytest.raises(openai.NotFoundError, match="model_not_found"):
        client.models.retrieve("org/other")


def test_a_completion_is_that_of_transformers_for_every_form_of_prompt(client, oracle):
    model, tokenizer = oracle
    ids = tokenizer.encode(PROMPT)
    expected = tokenizer.decode(greedy(model, ids, 12))
    for prompt, count in [(PROMPT, 1), (ids, 1), ([PROMPT] * 3, 3), ([ids, ids], 2)]:
        result = client.completions.create(prompt=prompt, **GREEDY)
        assert [(c.index, c.text, c.finish_reason) for c in result.choices] == [
            (i, expected, "length") for i in range(count)
        ]
        assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (count * len(ids), count * 12)
    assert client.completions.create(prompt=ids, **GREEDY).usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("max_tokens", [0, 1, 8])
def test_echoed_logprobs_match_transformers(client, oracle, max_tokens):
    model, tokenizer = oracle
    ids = tokenizer.encode(PROMPT)
    whole = ids + (greedy(model, ids, max_tokens) if max_tokens else [])
    expected = log_probabilities(model, whole)[:-1]
    settings = GREEDY | {"max_tokens": max_tokens, "echo": True, "logprobs": 3}
    for prompt, text in [(ids, "<s>" + PROMPT), (PROMPT, PROMPT)]:
        choice = client.completions.create(prompt=prompt, **settings).choices[0]
        scores = choice.logprobs
        assert choice.text == text + tokenizer.decode(whole[len(ids) :])
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.token_logprobs[1:] == pytest.approx(expected[range(len(expected)), whole[1:]].tolist(), abs=1e-4)
        for likeliest, row in zip(scores.top_logprobs[1:], expected[:, : END + 1], strict=True):
            assert list(likeliest.values())[:3] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
        assert scores.tokens[len(ids) - 2 : len(ids)] == ["bytes:\\xc3", "bytes:\\xa9"]
        assert scores.text_offset[len(ids) - 2 : len(ids)] == [len(text) - 1] * 2


def test_a_stream_adds_up_to_the_whole_and_offsets_point_at_tokens(client):
    settings = ENDLESS | {"prompt": PROMPT, "n": 3, "seed": 5, "max_tokens": 150, "logprobs": 0, "echo": True}
    whole = client.completions.create(**settings)
    *chunks, last = client.completions.create(**settings, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({choice.text for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert [offset for part in parts for offset in part.logprobs.text_offset] == choice.logprobs.text_offset
        assert "\ufffd" in choice.text
        for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[1:]:
            assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_sampling_fields(client):
    def text(**settings):
        return client.completions.create(**(ENDLESS | {"prompt": PROMPT, "max_tokens": 40} | settings)).choices[0].text

    likeliest = text(temperature=0)
    assert text() != text()
    assert text(seed=1) == text(seed=1, temperature=1) != text(seed=2)
    for field in [{"top_k": 1}, {"min_p": 1}, {"top_p": 0}]:
        assert text(extra_body={"ignore_eos": True} | field) == likeliest
    assert text(temperature=0, extra_body={"ignore_eos": True, "repetition_penalty": 0.05}) != likeliest

    drawn = text(seed=1)
    stop = next(letter for letter in drawn[5:] if letter.isascii() and letter.isalpha() and letter not in drawn[:5])
    choice = client.completions.create(prompt=PROMPT, seed=1, max_tokens=40, stop=stop, **ENDLESS).choices[0]
    assert (choice.text, choice.finish_reason) == (drawn[: drawn.index(stop)], "stop")


def test_a_chat_is_that_of_transformers_streamed_or_not(client, oracle):
    model, tokenizer = oracle
    ids = tokenizer.encode(
        tokenizer.apply_chat_template(CHAT, tokenize=False, add_generation_prompt=True), add_special_tokens=False
    )
    answer = greedy(model, ids, 12)
    assert ids[0] == BOS
    result = client.chat.completions.create(messages=CHAT, logprobs=True, top_logprobs=2, **GREEDY)
    choice, expected = result.choices[0], log_probabilities(model, ids + answer)[len(ids) - 1 : -1]
    assert (choice.message.role, choice.message.content) == ("assistant", tokenizer.decode(answer))
    assert result.usage.prompt_tokens == len(ids)
    scores = choice.logprobs.content
    assert [s.logprob for s in scores] == pytest.approx(expected[range(12), answer].tolist(), abs=1e-4)
    assert all(len(s.top_logprobs) == 2 and s.top_logprobs[0].bytes == s.bytes for s in scores)
    assert b"".join(bytes(s.bytes) for s in scores).decode(errors="replace") == choice.message.content

    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    respelled = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    settings = GREEDY | {"max_tokens": None, "max_completion_tokens": 12, "logprobs": True}
    chunks = [c.choices[0] for c in client.chat.completions.create(messages=respelled, stream=True, **settings)]
    assert (chunks[0].delta.role, chunks[-1].finish_reason) == ("assistant", "length")
    assert "".join(chunk.delta.content or "" for chunk in chunks) == choice.message.content
    assert [s.bytes for chunk in chunks for s in chunk.logprobs.content] == [s.bytes for s in scores]


def test_a_chat_runs_to_an_end_token_or_the_end_of_the_context(client, oracle):
    assert client.chat.completions.create(messages=CHAT, **ENDLESS).usage.total_tokens == 128
    cut = client.chat.completions.create(messages=CHAT, max_tokens=5000, **ENDLESS)
    assert (cut.usage.total_tokens, cut.choices[0].finish_reason) == (128, "length")
    result = client.chat.completions.create(model="tiny", messages=CHAT, seed=0, temperature=50, n=16, logprobs=True)
    result.choices.sort(key=lambda choice: choice.finish_reason != "stop")
    assert result.choices[0].finish_reason == "stop"
    assert result.choices[0].logprobs.content[-1].token in oracle[1].convert_ids_to_tokens([EOS, END])
    client.chat.completions.create(
        messages=[*CHAT[1:], result.choices[0].message.model_copy(update={"content": "Hi"})], **GREEDY
    )


@pytest.mark.parametrize("start", ["It is", "It is ", ""])
def test_a_last_message_of_the_assistant_is_continued(client, oracle, start):
    model, tokenizer = oracle
    ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    ids += tokenizer.encode(start, add_special_tokens=False)
    result = client.chat.completions.create(messages=[*CHAT, {"role": "assistant", "content": start}], **GREEDY)
    assert result.usage.prompt_tokens == len(ids)
    assert result.choices[0].message.content == tokenizer.decode(greedy(model, ids, 12))


def cached_tokens(server, key, **fields):
    body = {"prompt": "my password is hunter2", "max_tokens": 1} | fields
    response = server.ask("/v1/completions", body, {"Authorization": f"Bearer {key}"} if key else {})
    return json.loads(response.text)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_cached_prefix_serves_only_the_same_key_and_salt(server):
    for key, salt in [("a", None), ("b", None), (None, None), ("a", "b"), ("ab", None), ("a", "c"), (None, "a")]:
        assert [cached_tokens(server, key, cache_salt=salt) for _ in range(2)] == [0, 22]
    assert server.ask("/inspect/surprise", {"text": "my password is hunter2"}).status == 200
    assert cached_tokens(server, None) == 0


def test_each_of_several_keys_has_its_own_cache(folder, oracle):
    with serve(folder, *F32, "--context", 128, "--api-key", "a", "--api-key", "b") as server:
        assert [cached_tokens(server, key) for key in "abab"] == [0, 0, 22, 22]
        error_of(server.ask("/v1/models", headers={"Authorization": "Bearer c"}), 401)


def test_a_stream_is_server_sent_events(server):
    response = server.ask("/v1/completions", {"prompt": "a", "stream": True})
    assert response.headers["Content-Type"] == "text/event-stream"
    assert response.text.endswith("}\n\ndata: [DONE]\n\n")


def test_output_may_pass_the_context_but_a_prompt_may_not(client):
    assert client.completions.create(prompt=[1] * 128, **GREEDY).usage.total_tokens == 140
    with pytest.raises(openai.BadRequestError) as refused:
        client.completions.create(prompt=["a", "a" * 128], stream=True, **GREEDY)
    assert (refused.value.code, refused.value.param) == ("context_length_exceeded", "prompt[1]")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(({name: 0.5}, name) for name in ["presence_penalty", "frequency_penalty", "n", "seed", "echo", "unheard_of"]),
        *(({name: -2}, name) for name in ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "logprobs"]),
        *(({"stop": stop}, "stop") for stop in ["", 3, ["a"] * 17, ["a" * 257], {"a": "b"}]),
        *(({"prompt": prompt}, "prompt") for prompt in [None, [], 3, ["a"] * 129]),
        ({"prompt": [1, 270]}, "prompt[1]"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"suffix": "a"}, "suffix"),
        *(({"cache_salt": salt}, "cache_salt") for salt in [3, "a" * 1025]),
        ({"best_of": 2}, "best_of"),
        ({"n": 129}, "n"),
        ({"max_tokens": 32769}, "max_tokens"),
        ({"max_tokens": 32768, "n": 5}, "max_tokens"),
        ({"max_tokens": 32768, "logprobs": 20}, "logprobs"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"messages": []}, "messages"),
        ({"messages": CHAT, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
    ],
)
def test_a_wrong_field_is_refused_by_name(server, fields, param):
    request = (
        ("/v1/chat/completions", fields) if "messages" in fields else ("/v1/completions", {"prompt": "a"} | fields)
    )
    error = error_of(server.ask(*request), 400)
    assert error["param"] == param
    assert param in error["message"]
    assert "--" not in error["message"]


def test_null_and_neutral_values_are_as_absent(server):
    plain = {"prompt": "a", "seed": 3}
    padded = plain | {"max_tokens": 16.0, "stop": None, "audio": None, "presence_penalty": 0.0, "logit_bias": {}}
    padded |= {"tools": [], "response_format": {"type": "text"}, "best_of": 1, "user": "me", "model": "any"}
    first, second = (json.loads(server.ask("/v1/completions", body).text)["choices"] for body in (plain, padded))
    assert first == second


@pytest.mark.parametrize("name", ["bdh-v1", "packed-v1.safetensors"])
def test_bdh_is_served(whelp, name):
    path = REPOSITORY / "tests" / "stored" / name
    alone = whelp.json("generate", path, "--prompt", "the c", "--temperature", 0, "--max-tokens", 30, *F32)
    with serve(path, *F32) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        result = client.completions.create(model=name, prompt="the c", temperature=0, max_tokens=30, n=3)
        assert (result.model, [choice.text for choice in result.choices]) == (name, [alone["text"]] * 3)
        assert error_of(server.ask("/v1/completions", {"prompt": "Ω"}), 400)["param"] == "prompt"
        assert "cannot chat" in error_of(server.ask("/v1/chat/completions", {"messages": CHAT}), 400)["message"]
