"""What `whelp serve` refuses, and how it holds up under many clients."""

import gzip
import json
import random
import select
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest
from families import F32, new_model
from serving import error_of, serve

PATH = "/v1/completions"
LIMIT = 4 << 20
SHORT = {"prompt": "a", "max_tokens": 1}
# A tiny model is fast, so a request that must still be running is as long as one may be.
LONG = {"prompt": "a", "max_tokens": 32768, "n": 4, "ignore_eos": True}
MALFORMED = [b"", b"{", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"n": 1e999}', b"{}\0", b"[" * 99999]
KEY = {"Authorization": "Bearer sesame"}
SITE = "http://app.example:3000"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    new_model("llama", folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serve(model, *F32, "--context", 128) as running:
        yield running


@pytest.fixture(scope="module")
def guarded(model):
    flags = ("--allow-host", "Models.example", "--allow-origin", SITE)
    with serve(model, *flags, env={"WHELP_API_KEY": "sesame"}) as running:
        yield running


def test_the_key(guarded):
    assert "a context of 4096 tokens" in guarded.log()
    assert guarded.ask(PATH, SHORT, KEY).status == 200
    for wrong in ["", "sesame", "Bearer sesam", "Bearer sesamesesame", "Bearer Sesame", "Basic sesame"]:
        assert error_of(guarded.ask(PATH, SHORT, {"Authorization": wrong}), 401)["code"] == "invalid_api_key"
    for request in [("/v1/models",), ("/inspect/model",), ("/inspect/curves",), ("/inspect/layer", {})]:
        error_of(guarded.ask(*request), 401)
    page = guarded.ask("/")
    assert (page.status, page.headers["X-Content-Type-Options"]) == (200, "nosniff")
    assert {"default-src 'self'", "frame-ancestors 'none'"} <= set(page.headers["Content-Security-Policy"].split("; "))


def test_hosts(guarded):
    for host in ["localhost", "LOCALHOST:1", "[::1]:8000", "127.0.0.1", "models.example:443"]:
        assert guarded.ask("/", headers={"Host": host}).status == 200
    for host in ["", "other.example", "localhost.other.example", "127.0.0.1.other.example:8000"]:
        assert error_of(guarded.ask("/", headers={"Host": host}), 403)["code"] == "host_not_allowed"


def test_origins(guarded):
    for origin, allowed in [(guarded.url, None), (SITE, SITE)]:
        response = guarded.ask(PATH, SHORT, KEY | {"Origin": origin})
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, allowed)
    for origin in ["null", "http://other.example", "http://127.0.0.1:1", SITE + "0"]:
        assert error_of(guarded.ask(PATH, SHORT, KEY | {"Origin": origin}), 403)["code"] == "origin_not_allowed"
    question = {"Origin": SITE, "Access-Control-Request-Headers": "authorization"}
    preflight = guarded.ask(PATH, headers=question, method="OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")


def test_wrong_paths_methods_and_http(server):
    error_of(server.ask("/v1/embeddings", SHORT), 404)
    error_of(server.ask("/%ff%0a"), 404)
    error_of(server.ask("/" + "a" * 9000), 414)
    error_of(server.ask(PATH, method="BREW"), 400)
    for request in [server.ask(PATH), server.ask(PATH, SHORT, method="PUT"), server.ask("/v1/models", SHORT)]:
        error_of(request, 405)
        assert "OPTIONS" in request.headers["Allow"]


@pytest.mark.parametrize("path", [PATH, "/inspect/surprise"])
def test_wrong_bodies(server, path):
    for body in MALFORMED:
        assert error_of(server.ask(path, body), 400)["code"] == "invalid_json"
    error_of(server.ask(path, b" " * (LIMIT + 1)), 413)
    error_of(server.ask(path, iter([b" " * 65536] * 200)), 413)
    error_of(server.ask(path, gzip.compress(b"{}"), {"Content-Encoding": "gzip"}), 415)


def test_bodies_at_the_limits(server):
    body = json.dumps(SHORT).encode().ljust(LIMIT)
    assert server.ask(PATH, body, {"Content-Type": "application/x-www-form-urlencoded"}).status == 200
    assert server.ask(PATH, iter([body])).status == 200
    for depth, status in [(31, 200), (32, 400)]:
        nested = {"prompt": '"' + "[" * 40, "metadata": json.loads("[" * depth + "]" * depth)}
        assert server.ask(PATH, nested).status == status
    assert "values" in error_of(server.ask(PATH, SHORT | {"metadata": [{}] * 600_000}), 400)["message"]
    error_of(server.ask("/" + "a" * 8000, SHORT), 404)


def test_damaged_requests_never_fault_the_server(server):
    draw = random.Random(0)
    good = json.dumps({"prompt": [[1, 2], "é"], "max_tokens": 2, "stop": ["a"], "echo": True, "logprobs": 1}).encode()
    for _ in range(200):
        at = draw.randrange(len(good))
        response = server.ask(PATH, good[:at] + bytes([draw.choice(b'"[]{},-.0e\\\xff ')]) + good[at + 1 :])
        assert response.status in (200, 400)
        json.loads(response.text)


def test_idle_and_dripping_connections_are_closed_and_block_nobody(server):
    connections = [server.connect() for _ in range(40)]
    for connection in connections:
        connection.connect()
    dripping = connections[0].sock
    dripping.sendall(b"GET / HTTP/1.1\r\nX-Slow: ")
    assert server.ask(PATH, SHORT).status == 200
    for _ in range(300):
        if select.select([dripping], [], [], 0.2)[0]:
            break
        dripping.sendall(b"a")
    assert dripping.recv(12) == b"HTTP/1.1 400"
    assert [connection.sock.recv(1) for connection in connections[1:]] == [b""] * 39
    for connection in connections:
        connection.close()


def wait_for_status(server, status):
    """Of a request that needs a place but not the model: 400 with room, 429 without."""
    deadline = time.monotonic() + 60
    while (response := server.ask(PATH, {})).status != status:
        assert time.monotonic() < deadline
    return response


def hold_place(server, body):
    """A connection whose request has been let in, and has filled the server."""
    while True:
        connection = server.send(PATH, body)
        while True:
            if server.ask(PATH, {}).status == 429:
                return connection
            if select.select([connection.sock], [], [], 0)[0]:
                break  # it met the probe, and was refused
        connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_leavers_free_their_places(model, stream):
    with serve(model, "--batch-size", 1, "--queue", 1) as server:
        running = server.send(PATH, LONG | {"stream": True}).getresponse()
        running.readline()
        waiting = hold_place(server, LONG | {"stream": stream})
        full = wait_for_status(server, 429)
        assert (error_of(full, 429)["code"], full.headers["Retry-After"]) == ("queue_full", "1")
        error_of(server.ask("/inspect/layer", {}), 429)
        assert server.ask("/v1/models").status == 200

        waiting.close()
        wait_for_status(server, 400)
        following = hold_place(server, SHORT)
        assert not select.select([following.sock], [], [], 0)[0]
        running.close()
        assert following.getresponse().status == 200


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_and_tells_its_clients(model, number):
    with serve(model) as server, server.send(PATH, LONG | {"stream": True}).getresponse() as response:
        response.readline()
        server.process.send_signal(number)
        assert (
            "stopping" in json.loads(response.read().split(b"\ndata: ")[-1].removeprefix(b"data: "))["error"]["message"]
        )
        assert server.process.wait(timeout=60) == 0


def test_wrong_flags(whelp, model, server):
    assert "is taken" in whelp.refusal("serve", model, "--port", server.url.rpartition(":")[2], *F32, timeout=60)
    for flag, value, message in [
        ("--port", 65536, "--port must be from 0 to 65535"),
        ("--batch-size", 0, "--batch-size must be from 1"),
        ("--queue", -1, "--queue must be from 0"),
        ("--context", 1 << 30, "--context"),
        ("--api-key", "", "is empty"),
        ("--allow-host", "a.example:80", "no scheme or port"),
        ("--allow-origin", "*", "takes an origin"),
    ]:
        assert message in whelp.refusal("serve", model, "--port", 0, flag, value, *F32, timeout=60)


def scores_of(server, body):
    """Each token that was drawn, with the gap between the two likeliest in its place."""
    response = server.ask(PATH, body)
    assert response.status == 200, response.text
    documents = [line[6:] for line in response.text.split("\n\n")[:-2]] if body.get("stream") else [response.text]
    parts = [json.loads(document)["choices"][0]["logprobs"] for document in documents]
    pairs = (pair for part in parts for pair in zip(part["tokens"], part["top_logprobs"], strict=True))
    return [(token, max(top.values()) - sorted(top.values())[-2]) for token, top in pairs]


def text_of(server, body):
    return json.loads(server.ask(PATH, body).text)["choices"][0]["text"]


def resident_mib(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def is_sanitized(process):
    return "libasan" in Path(f"/proc/{process.pid}/maps").read_text()


def test_a_refused_prompt_of_one_long_word_leaves_no_memory_taken(server):
    before = resident_mib(server.process)
    assert error_of(server.ask(PATH, {"prompt": "a" * (LIMIT - 100)}), 400)["code"] == "context_length_exceeded"
    # Merging it takes 96 MiB, and the allocator keeps up to 64 of what is freed.
    assert is_sanitized(server.process) or resident_mib(server.process) - before < 96


def test_32_clients_get_what_they_would_alone_and_memory_stays_flat(model):
    draw = random.Random(0)
    common = {"temperature": 0, "logprobs": 2, "ignore_eos": True}
    # Shared beginnings reuse caches, and the longest slide past the context.
    prompts = [
        "the wolf " * draw.randrange(6) + "".join(draw.choices("abcé ", k=draw.randrange(1, 20))) for _ in range(40)
    ]
    bodies = [common | {"prompt": prompt, "max_tokens": draw.randrange(1, 50)} for prompt in prompts]
    for body in bodies[::3]:
        body["repetition_penalty"] = 1.3
    plain = [body | {"logprobs": None, "temperature": 1, "seed": seed} for seed, body in enumerate(bodies)]

    with serve(model, *F32, "--context", 96) as server, ThreadPoolExecutor(32) as clients:
        alone = [scores_of(server, body) for body in bodies]
        texts = [text_of(server, body) for body in plain]

        def visit(number):
            dice = random.Random(number)
            kind, index, stream = dice.random(), dice.randrange(len(bodies)), dice.random() < 0.5
            if kind < 0.02:
                error_of(server.ask(PATH, b" " * (LIMIT + 1)), 413)
            elif kind < 0.12:
                error_of(server.ask(PATH, dice.choice(MALFORMED)), 400)
            elif kind < 0.25:
                leaver = server.send(PATH, LONG | {"n": 1, "stream": stream})
                if stream:
                    with leaver.getresponse() as response:
                        response.readline()
                leaver.close()
            elif kind < 0.5:
                assert text_of(server, plain[index]) == texts[index]
            else:
                together = scores_of(server, bodies[index] | {"stream": stream})
                gaps = [gap for (token, gap), (other, _) in zip(alone[index], together, strict=True) if token != other]
                assert not gaps or gaps[0] < 1e-3

        resident = []
        for first in range(0, 4000, 1000):
            list(clients.map(visit, range(first, first + 1000)))
            resident.append(resident_mib(server.process))
        if is_sanitized(server.process):
            # It holds freed memory back, and looks for leaks itself when the program ends.
            server.process.terminate()
            assert server.process.wait(60) == 0, server.log()
        else:
            # A leak grows in every thousand. The allocator settles, but now and then takes a step of a few MiB.
            assert min(after - before for before, after in pairwise(resident)) < 1, resident
            assert resident[-1] - resident[0] < 16, resident
        assert "error" not in server.log()
