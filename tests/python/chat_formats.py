"""Chat templates that behave as those of well-known families do, on a tiny model that has their tokens."""

import json
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

# Any role is printed; nothing but the content is; a system message is made up.
SMOLLM = r"""{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nYou help.<|im_end|>\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# Reasoning shows only after the last question; other roles and content that is no string vanish.
QWEN = r"""{%- set asked = namespace(last=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}
  {{- '<|im_start|>system\n' ~ (messages[0].content ~ '\n\n' if messages[0].role == 'system' else '') ~ '<tools>' }}
  {%- for tool in tools %}{{ '\n' ~ tool | tojson }}{% endfor %}{{ '\n</tools><|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
  {%- set text = m.content if m.content is string else '' %}
  {%- if m.role == 'user' or (m.role == 'system' and not (tools and loop.first)) %}
    {{- '<|im_start|>' ~ m.role ~ '\n' ~ text ~ '<|im_end|>\n' }}
  {%- elif m.role == 'tool' %}
    {{- '<|im_start|>user\n<tool_response>\n' ~ text ~ '\n</tool_response><|im_end|>\n' }}
  {%- elif m.role == 'assistant' %}
    {%- set thought = m.reasoning_content or '' %}
    {%- if not thought and '</think>' in text %}
      {%- set thought = text.split('</think>')[0].split('<think>')[-1] %}
      {%- set text = text.split('</think>')[-1].lstrip('\n') %}
    {%- endif %}
    {{- '<|im_start|>assistant\n' }}
    {%- if loop.index0 > asked.last and (loop.last or thought) %}
      {{- '<think>\n' ~ thought.strip('\n') ~ '\n</think>\n\n' }}
    {%- endif %}
    {{- text }}
    {%- for call in m.tool_calls or [] %}
      {{- ('\n' if text or not loop.first else '') ~ '<tool_call>\n{"name": "' ~ call.function.name }}
      {{- '", "arguments": ' ~ call.function.arguments | tojson ~ '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

# It prints the date, moves the tools into the first question, and shows one call in place of a message's content.
LLAMA = r"""{%- macro header(role) %}{{ '<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' }}{% endmacro %}
{%- set has_system = messages[0].role == 'system' %}
{{- bos_token ~ header('system') ~ 'Today: ' ~ (date_string or strftime_now('%d %b %Y')) ~ '\n\n' }}
{{- (messages[0].content | trim if has_system else '') ~ '<|eot_id|>' }}
{%- for m in (messages[1:] if has_system else messages) %}
  {%- if 'tool_calls' in m %}
    {%- if m.tool_calls | length != 1 %}{{ raise_exception('tool_calls must hold one call') }}{% endif %}
    {%- set call = m.tool_calls[0].function %}
    {{- header('assistant') ~ '{"name": "' ~ call.name ~ '", "parameters": ' ~ call.arguments | tojson ~ '}' }}
  {%- elif m.role in ['tool', 'ipython'] %}
    {{- header('ipython') ~ m.content | tojson }}
  {%- else %}
    {{- header(m.role) }}
    {%- if loop.first and tools %}{% for tool in tools %}{{ tool | tojson(indent=4) ~ '\n\n' }}{% endfor %}{% endif %}
    {{- m.content | trim }}
  {%- endif %}
  {{- '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""

# The system message opens the first question, roles must alternate, and a turn does not end with the EOS token.
GEMMA = r"""{%- set has_system = messages[0].role == 'system' %}
{{- bos_token }}
{%- for m in (messages[1:] if has_system else messages) %}
  {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('each role must alternate') }}{% endif %}
  {{- '<start_of_turn>' ~ ('model' if m.role == 'assistant' else m.role) ~ '\n' }}
  {{- (messages[0].content ~ '\n\n' if has_system and loop.first else '') ~ m.content | trim ~ '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}"""

# The system message and the tools move to the last question, calls show their ids, and an answer has no header.
MISTRAL = r"""{%- set asked = namespace(last=-1) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set asked.last = loop.index0 %}{% endif %}{% endfor %}
{{- bos_token }}
{%- for m in messages %}
  {%- if m.role == 'user' %}
    {%- set is_last = loop.index0 == asked.last %}
    {%- if is_last and tools %}{{ '[AVAILABLE_TOOLS] ' ~ tools | tojson ~ '[/AVAILABLE_TOOLS]' }}{% endif %}
    {{- '[INST] ' ~ (messages[0].content ~ '\n\n' if is_last and messages[0].role == 'system' else '') }}
    {{- m.content ~ '[/INST]' }}
  {%- elif m.tool_calls %}
    {{- '[TOOL_CALLS] [' }}
    {%- for call in m.tool_calls %}
      {{- (call.function | tojson)[:-1] ~ ', "id": "' ~ call.id ~ '"}' ~ ('' if loop.last else ', ') }}
    {%- endfor %}
    {{- ']' ~ eos_token }}
  {%- elif m.role == 'assistant' %}
    {{- ' ' ~ m.content | trim ~ eos_token }}
  {%- elif m.role == 'tool' %}
    {{- '[TOOL_RESULTS] {"content": ' ~ m.content ~ ', "call_id": "' ~ m.tool_call_id ~ '"}[/TOOL_RESULTS]' }}
  {%- endif %}
{%- endfor %}"""

EXAMPLE = (Path(__file__).resolve().parents[2] / "examples" / "tools.jinja").read_text(encoding="utf-8")

# By family: the template, the EOS token, and the token that ends a turn.
FAMILIES = {
    "smollm": (SMOLLM, "<|im_end|>", "<|im_end|>"),
    "qwen": (QWEN, "<|im_end|>", "<|im_end|>"),
    "llama": (LLAMA, "<|eot_id|>", "<|eot_id|>"),
    "gemma": (GEMMA, "</s>", "<end_of_turn>"),
    "mistral": (MISTRAL, "</s>", "</s>"),
    "example": (EXAMPLE, "<|im_end|>", "<|im_end|>"),
}
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SPECIAL += ["<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "<sql>"]
WORDS = "Where is the spare key? Under the blue pot.\n\nThe colour of box 1 is green, purple, orange or silver. "
# As SmolLM2's does, the vocabulary lacks some bytes.
MISSING_BYTE = "\x04"


def write_family(folder, family):
    template, eos, _ = FAMILIES[family]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = sorted(set(pre_tokenizers.ByteLevel.alphabet()) - {chr(0x100 + ord(MISSING_BYTE))})
    tokenizer.train_from_iterator([WORDS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens(["<think>", "</think>"])

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    ids = {"bos_token_id": tokenizer.token_to_id("<s>"), "eos_token_id": tokenizer.token_to_id(eos)}
    config = transformers.LlamaConfig(vocab_size=tokenizer.get_vocab_size(), initializer_range=0.1, **sizes, **ids)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder
