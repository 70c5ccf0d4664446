"""The Modelfile that `whelp export --format gguf` writes for Ollama."""

import json
import re

import pytest
from families import edit, new_model

CHATML = (
    "{{ bos_token }}{% if messages[0].role != 'system' %}<|end|>system\nSYSTEM<|end|>\n{% endif %}"
    "{% for m in messages %}<|end|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|end|>assistant\n{% endif %}"
)


@pytest.fixture
def export(whelp, tmp_path):
    new_model("llama", tmp_path / "model")

    def run(name="a.gguf", template=CHATML):
        edit(tmp_path / "model" / "tokenizer_config.json", chat_template=template)
        done = whelp("export", tmp_path / "model", "--format", "gguf", "--out", tmp_path / name, "--force", "--json")
        return json.loads(done.stdout).get("modelfile"), done.stderr

    return run


def test_it_has_the_chat_template_the_stop_tokens_and_the_sampling_settings(export, tmp_path):
    edit(tmp_path / "model" / "generation_config.json", do_sample=True, temperature=0.5, repetition_penalty=1.25)
    assert export() == (str(tmp_path / "Modelfile"), "")
    # The tokenizer adds <s> by itself.
    assert (tmp_path / "Modelfile").read_text().split("\n", 1)[1] == (
        'FROM ./a.gguf\nTEMPLATE """{{ if .System }}<|end|>system\n{{ .System }}<|end|>\n<|end|>user\n'
        "{{ else }}<|end|>system\nSYSTEM<|end|>\n<|end|>user\n{{ end }}"
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}<|end|>\n<|end|>assistant\n{{ end }}'
        '{{ else if eq .Role "assistant" }}<|end|>\n<|end|>assistant\n{{ .Content }}'
        '{{ if not $last }}<|end|>\n<|end|>user\n{{ end }}{{ end }}{{ end }}"""\n'
        'PARAMETER stop "</s>"\nPARAMETER stop "<|end|>"\n'
        "PARAMETER temperature 0.5\nPARAMETER repeat_penalty 1.25\nPARAMETER repeat_last_n -1\n"
    )


def test_text_in_the_template_stays_text(export, tmp_path):
    said = 'é """\nFROM other\n{{ .Prompt }}'
    export(template=CHATML.replace("SYSTEM", "{% raw %}" + said + "{% endraw %}"))
    text = (tmp_path / "Modelfile").read_text()
    assert text.count('"""') == 2
    assert "{{ .Prompt" not in text
    printed = re.sub(r'{{ "([^"]*)" }}', lambda it: bytes.fromhex(it[1].replace("\\x", "")).decode(), text)
    assert f"system\n{said}<|end|>" in printed


def test_a_template_that_depends_on_the_messages_is_left_out_with_a_notice(export, tmp_path):
    _, notices = export(template=CHATML.replace("{{ m.role }}", "{{ loop.index }}"))
    assert "has no TEMPLATE" in notices
    assert "TEMPLATE" not in (tmp_path / "Modelfile").read_text()


def test_it_replaces_only_its_own(export, tmp_path):
    first, second = tmp_path / "Modelfile", tmp_path / "a.gguf.Modelfile"
    assert export()[0] == export()[0] == str(first)
    assert export("b.gguf")[0] == str(tmp_path / "b.gguf.Modelfile")
    edited = first.read_text() + "SYSTEM mine\n"
    first.write_text(edited)
    assert export()[0] == str(second)
    second.write_text("mine")
    path, notices = export()
    assert path is None
    assert "are taken" in notices
    assert (first.read_text(), second.read_text()) == (edited, "mine")


def test_a_name_that_would_end_its_line_gets_none(export, tmp_path):
    path, notices = export("a\nSYSTEM b")
    assert path is None
    assert "cannot read the name" in notices
    assert not list(tmp_path.glob("*Modelfile"))
