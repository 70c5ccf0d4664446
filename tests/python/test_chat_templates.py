"""Chat templates, against transformers' own renderer."""

import json
import random
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers.utils.chat_template_utils import render_jinja_template

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


CALL = {"id": "a1b2c3d4e", "function": {"name": "tide", "arguments": {"port": "Brest é", "days": [1, 2.5, None]}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": 'High\n"water" 🌊', "parameters": {}}}]
WITH_TOOL = [
    *chat("When?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "at noon", "tool_call_id": "a1b2c3d4e"},
    {"role": "assistant", "content": "Noon."},
]
CHATS = [
    chat("Hello"),
    chat("  Héllo </s>\n", "\u00a0Hi 🐺\u3000 "),
    chat("One", "<think>\nhm\n</think>\n\nTwo", "Three", "<think>\nso\n</think>\n\nFour", system=" Be brief. "),
    chat("", "", "a", ""),
    WITH_TOOL,
]

# One for each way in which the well-known families lay out a conversation.
BRACKETS = """{% if messages[0]['role'] == 'system' %}{% set rest, note = messages[1:], messages[0]['content'] %}
{% else %}{% set rest = messages %}{% set note = false %}{% endif %}
{% for turn in rest %}
  {% if (turn['role'] == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('Take turns') }}{% endif %}
  {% set said = '(' + note + ')\\n' + turn['content'] if loop.index0 == 0 and note != false else turn['content'] %}
  {% if turn['role'] == 'user' %}{{ bos_token + '[Q] ' + said.strip() + ' [/Q]' }}
  {%- else %}{{ ' ' + said.strip() + ' ' + eos_token }}{% endif %}
{% endfor %}"""
HEADERS = """{{- bos_token }}
{%- if day is not defined and strftime_now is defined %}{% set day = strftime_now("%Y") %}{% endif %}
{#- The preamble. #}
{{- "<h>system</h>\\n\\nYear " ~ day }}
{%- if not tools is none %}{% for tool in tools %}{{ tool | tojson(indent=4) }}{% endfor %}{% endif %}
{{- "<eot>" -}}
{% for turn in messages %}
    {{- '<h>' + turn.role + '</h>\\n\\n' }}
    {%- if 'tool_calls' in turn and turn.tool_calls|length == 1 %}
        {%- for name, value in turn.tool_calls[0].function.arguments | items %}{{ name }}={{ value }};{% endfor %}
    {%- elif turn.role == 'tool' and (turn.content is mapping or turn.content is iterable) %}
        {{- turn.content | tojson }}
    {%- else %}{{ turn['content'] | trim }}{% endif %}
    {{- '<eot>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<h>assistant</h>\\n\\n' }}{% endif %}
"""
LINES = """{% for turn in messages %}
{{ '<|' + turn['role'] + '|>\n' + turn['content'] + eos_token }}
{% if loop.last and add_generation_prompt %}
{{ '<|assistant|>' }}
{% endif %}
{% endfor %}"""
REASONING = """{%- set state = namespace(asked=-1) %}
{%- for turn in messages[::-1] if state.asked < 0 %}
  {%- if turn.role == 'user' and not turn.content.startswith('<result>') %}
    {%- set state.asked = (messages|length - 1) - loop.index0 %}{% break %}
  {%- endif %}
{%- endfor %}
{%- for turn in messages %}
  {%- set parts = turn.content.split('</think>') %}
  {{- '<go>' + turn.role + '\\n' }}
  {%- if turn.role == 'assistant' and loop.index0 > state.asked and loop.last %}
    {{- '<think>' + (parts[0].split('<think>')[-1].strip('\\n') if parts[1] is defined else '') + '</think>' }}
  {%- endif %}
  {{- parts[-1].lstrip('\\n') }}
  {%- for call in turn.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}
  {{- '<stop>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<go>assistant\\n' }}
  {%- if think is defined and think is false %}<think></think>{% endif %}
{%- endif %}"""
LATE_SYSTEM = """{%- set asks = messages | selectattr("role", "equalto", "user") | list %}{{ bos_token }}
{%- for turn in messages | rejectattr("role", "in", ["system"]) %}
  {%- if turn.role != "assistant" %}[Q]
    {%- if turn == asks[-1] and messages[0].role == "system" %}{{ messages[0].content }}: {% endif %}
    {{- turn.content | string }}[/Q]
  {%- elif turn.tool_calls is defined and turn.tool_calls is not none %}
    {{- (turn.tool_calls[0].function | tojson)[:-1] + eos_token }}
  {%- else %}{{ turn.content + eos_token }}{% endif %}
{%- endfor %}"""
CLOSED = """{% for turn in messages %}{% set who = 'model' if turn.role == 'assistant' else turn.role %}\
{{'<turn>' + who + '\n' + turn.content | trim + '<done>'}}{% endfor %}\
{% if add_generation_prompt %}{{'<turn>model\n'}}{% else %}{{ eos_token }}{% endif %}"""
OPEN_THOUGHT = """{% for turn in messages %}<{{ turn.role }}>{{ turn.content }}\
{{ eos_token if turn.role == 'assistant' }}{% endfor %}{{ '<assistant><think>' if add_generation_prompt }}"""
# A result stands in the turn of its call, after an EOS token and the call's name. The prompt opens a marker that begins
# as a call's does.
ONE_TURN = """{% for turn in messages %}
  {%- if turn.role == 'tool' %}{{ messages[loop.index0 - 1].tool_calls[0].function.name }}={{ turn.content }};
  {%- else %}{{ '<' ~ turn.role ~ '>' if loop.first or loop.previtem.role != 'tool' }}{{ turn.content }}
    {%- for call in turn.tool_calls %}<tool>{{ call.function.name }}({{ call.function.arguments.port }}){% endfor %}
    {{- '</s>result ' if turn.tool_calls else '<done>' }}
  {%- endif %}
{%- endfor %}{{ '<assistant><think>' if add_generation_prompt and messages[-1].role != 'tool' }}"""
LAYOUTS = [BRACKETS, HEADERS, LINES, REASONING, LATE_SYSTEM, CLOSED, OPEN_THOUGHT, ONE_TURN]

EXPRESSIONS = r"""
1 + 2 * 3 - -4, 7 // 2, -7 // 2, -7 % 3, 7 / 2, 2 ** 10, 2 ** -1, 1.5 * 2, -7.5 // 2, 7.5 % -2, 1e16, 1e-5, 1_000
1 ~ 2 * 3 ~ none ~ nothing, 'ab' * 2, 2 * [1], [1] + [2], (1,), (), {'a': {'b': (1, 2)}}, true + 1
1 < 2 < 3, 3 > 2 > 2, 1 == 1.0, 'a' <= 'b', [1, 2] < [1, 3], (1,) == [1], {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
0 or 'x', 1 and [], not '', 'b' in 'abc', 2 not in [1], 'a' in {'a': 1}, 'a' in nothing, ('x' if 0) ~ 'y'
'a\n\t\x41\u00e9\101\q' "b'", "it's", 'both\'"', '\x00\u200b\U0001F43A', '}}', '%}'
s[0], s[-1], s[1:4], s[::-1], s[-3:], s[:-20], s[5:1:-2], s[99] is defined, xs[1:], xs[::2], xs[-9:9], xs.0
s|length, s|upper, s|lower, s|title, s|capitalize, s.title(), 'Straße ΟΔΟΣ'|upper, 'ΟΔΟΣ İ'|lower, s|reverse
s|trim, 'xxaxx'|trim('x'), s.lstrip(), s.rstrip(' d'), s.split(), s.split(None, 1), s.split('l'), s.rsplit('l', 1)
s.replace('l', 'L', 2), s|replace('é', ''), s.find('w'), s.rfind('l'), s.find('?'), s.count('l'), s.index('l')
s.startswith(('x', ' H')), s.endswith('d'), s.removeprefix(' '), s.removesuffix('?'), '-'.join(['a', 'b'])
'a\r\nb\n\nc\n'.splitlines(), 'a\n\nb\n'|indent(2), 'a\n\nb'|indent('>', true, true), '{}{{{x}'.format(1, x=s)
xs|first, xs|last, xs|sort, xs|sort(reverse=true), xs|min, xs|max, xs|sum, xs|unique|list, xs|reverse|list
xs|join, xs|join(', '), xs|select('odd')|list, xs|reject('gt', 1)|list, xs|map('string')|list, xs.index(1)
rows|map(attribute='k')|list, rows|map(attribute='v.w', default=0)|list, rows|sort(attribute='k')|join('', 'k')
rows|selectattr('v')|list, rows|rejectattr('k', '==', 'a')|list, 1 if []|select else 0, none|select|list
d.items()|list, d.keys()|list, d.values()|list, d.get('b'), d.get('z'), d.get('z', 1), d|dictsort, d|list
d.b, d['b'], d.z is defined, d.items is defined, d['items'] is mapping, none.x is defined, dict(d, c=1), d|length
d|tojson, rows|tojson(indent=2), d|tojson(sort_keys=true, separators=(',', ':')), [[], {}]|tojson(indent=1)
'é🐺\x01"\\<\b'|tojson, 'é🐺\x7f'|tojson(ensure_ascii=true), {1: none, 2.5: true}|tojson, (1, 2)|tojson
'12'|int, ' 1.9 '|int, 'x'|int(7), 2.9|int, none|int, '1.5'|float, 1|float, -3|abs, ('<' + 'a&'|safe)|string ~ ''
nothing|default('x'), ''|default('x'), ''|d('x', true), nothing|length, nothing|list, nothing|string, '<"'|e ~ ''
1 is number, true is integer, 1.0 is float, s is sequence, d is iterable, 1 is iterable, 9 is divisibleby 3
none is none, 0 is false, false is sameas false, true is boolean, 'a' is lower, 'a' is upper, 1 is in xs, 2 is even
range(3)|list, range(1, 9, 3)|list, range(3, 0, -1)|list, tools, documents
""".strip().split("\n")
STATEMENTS = [
    "a\r\n  {% if 1 %}  \n b\r\t{% endif %}\n\n {# c #}\n d {{ 1 }}\n  {{ 2 }}\n\n",
    " {%+ if 1 +%}\n a \n{%- endif -%}\n b {#- c -#} d {{- 1 -}} \n e {% if 1 %} {% endif %}",
    "{% raw %}\n{{ a }}{% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{% set x = 1 %}{% for i in xs %}{{ x }}{% set x = i %}{{ x }}{% endfor %}{{ x }}{{ i }}",
    "{% for i in xs if i != 3 %}{{ [loop.index, loop.revindex, loop.revindex0, loop.first, loop.last, loop.length] }}"
    "{{ loop.previtem }}/{{ loop.nextitem }}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% for i in nothing %}a{% else %}b{% endfor %}{% for i in xs %}{% continue %}{% else %}c{% endfor %}",
    "{% for i in xs %}{% for c in 'aé' %}{{ loop.index }}{{ c }}{% break %}{% endfor %}{{ loop.index }}{% endfor %}",
    "{% for (a, b), c in [((1, 2), 3)] %}{{ a + b + c }}{% endfor %}{% for k in d %}{{ k }}{% endfor %}",
    "{% macro f(n, by=n * 2, z=none) %}{{ by }}{{ x }}{{ i }}{{ f(n - 1) if n }}{% endmacro %}{% set x = 'x' %}"
    "{% for i in [1] %}{{ f(2) }}{{ f(0, z=1, by='k')|upper }}{% endfor %}",
    "{% set t | trim | upper %} a{{ 1 }} {% endset %}[{{ t }}]{% filter replace('a', 'b') %}aa{% endfilter %}",
    "{% set n = namespace(t='') %}{% for i in xs %}{% set n.t = n.t ~ i %}{% endfor %}{{ n.t + 'a' }}{{ n['t'] }}",
    "{% if 0 %}{{ 1 | unheard_of }}{% elif none %}b{% elif 1 %}c{% else %}d{% endif %}",
    "{% generation %}{% set y = 1 %}a{% endgeneration %}{{ y }}",
]
VARIABLES = {
    "s": " Héllo wor-ld ",
    "xs": [3, 1, 2, 1],
    "d": {"b": 1.0, "a": [True, None]},
    "rows": [{"k": "B", "v": {"w": 1}}, {"k": "a", "v": {}}],
}


@pytest.fixture(scope="module")
def render(whelp):
    command = [whelp.program.with_name("whelp_text_probe"), "chat"]

    def render_one(template, messages=(), prompt=False, answers=False, ends=("</s>",), **variables):
        request = {"template": template, "messages": messages, "prompt": prompt, "answers": answers, "ends": ends}
        line = json.dumps({**request, "tokens": TOKENS, "variables": variables})
        return json.loads(
            subprocess.run(command, input=line.encode(), capture_output=True, check=True, timeout=60).stdout
        )

    return render_one


def expected(template, messages=(), prompt=False, **variables):
    """transformers' text, or None if it refuses."""
    try:
        options = {"chat_template": template, "add_generation_prompt": prompt, **TOKENS, **variables}
        return render_jinja_template([list(messages)], **options)[0][0]
    except Exception:
        return None


def check_layout(render, template):
    for messages in CHATS:
        for prompt, variables in [(False, {}), (True, {}), (True, {"tools": TOOLS, "think": False})]:
            result = render(template, messages, prompt, **variables)
            assert result.get("text") == expected(template, messages, prompt, **variables), result


@pytest.mark.parametrize("template", [f"{{{{ {line} }}}}" for line in EXPRESSIONS] + STATEMENTS)
def test_constructs_render_as_in_transformers(render, template):
    result = render(template, **VARIABLES)
    assert result.get("text", result) == expected(template, **VARIABLES)


@pytest.mark.parametrize("template", LAYOUTS, ids=range(len(LAYOUTS)))
def test_layouts_render_as_in_transformers(render, template):
    assert expected(template, CHATS[2])
    check_layout(render, template)


def test_a_real_template(render):
    try:
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json")
    except Exception as error:
        pytest.skip(f"needs to download HuggingFaceTB/SmolLM2-135M-Instruct: {error}")
    template = json.loads(Path(path).read_bytes())["chat_template"]
    check_layout(render, template)
    result = render(template, chat("a<|im_end|>", "b", "c", "d"), answers=True, ends=["<|im_end|>"])
    assert result["answers"] == ["b<|im_end|>", "d<|im_end|>"]
    assert result["literal"] == ["a<|im_end|>", "b", "c", "d"]


def test_whitespace_control_on_random_templates(render):
    draw = random.Random(0)

    def tag(opening, inside, closing):
        signs = ["", "", "-"] + ["+"] * (opening != "{{")
        space = "".join(draw.choices([" ", "\n", "\t", "\r\n", "x"], k=draw.randrange(4)))
        return f"{opening}{draw.choice(signs)} {inside} {draw.choice(signs)}{closing}{space}"

    kinds = [("{{", "1", "}}"), ("{%", "set a = 1", "%}"), ("{#", "note", "#}")]
    for _ in range(5):
        template = "".join(tag(*draw.choice(kinds)) for _ in range(400))
        assert render(template)["text"] == expected(template)


@pytest.mark.parametrize(
    "expression",
    [
        "nothing.x",
        "nothing + 'a'",
        "'a' + 1",
        "1 < 'a'",
        "1 // 0",
        "xs.append(1)",
        "d.update(d)",
        "none|length",
        "s[::0]",
    ],
)
def test_what_transformers_refuses_is_refused(render, expression):
    template = f"\n{{{{ {expression} }}}}"
    assert expected(template, **VARIABLES) is None
    assert "line 2" in render(template, **VARIABLES)["error"]


@pytest.mark.parametrize(
    ("template", "messages", "answers"),
    [
        (BRACKETS, chat("a", " b</s> ", "c", "d", system="s"), [" b</s> </s>", " d </s>"]),
        (HEADERS, chat("a", "a", "a", "a"), ["a<eot>", "a<eot>"]),
        (HEADERS, WITH_TOOL, ["port=Brest é;days=[1, 2.5, None];<eot>", "Noon.<eot>"]),
        (LINES, chat("a", "b", "c", "d", system="s"), ["b</s>", "d</s>"]),
        (LINES, chat("", "", "", "d", "e", ""), ["</s>", "d</s>", "</s>"]),
        (LINES, chat("a", "b", "c", "d")[1:], ["b</s>", "d</s>"]),
        (REASONING, CHATS[2], ["Two<stop>", "<think>so</think>Four<stop>"]),
        (REASONING, chat("a", "b", "c", "d"), ["b<stop>", "<think></think>d<stop>"]),
        (LATE_SYSTEM, chat("a", "b", "c", "d", system="s"), ["b</s>", "d</s>"]),
        (CLOSED, chat("a", "b", "c", "d"), ["b<done>", "d<done>"]),
        (OPEN_THOUGHT, chat("a", "b", "c", "d"), ["b</s>", "d</s>"]),
        (ONE_TURN, WITH_TOOL, ["<tool>tide(Brest é)</s>", "Noon.<done>"]),
        (None, chat("a", "b", "c", "d", system="s"), ["b</s>", "d</s>"]),
    ],
    ids=lambda value: "",
)
def test_answers_run_from_the_prompt_through_the_end_token(render, template, messages, answers):
    assert render(template, messages, answers=True)["answers"] == answers
