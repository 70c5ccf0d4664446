"""Writes docs/settings.md from the settings' declarations. `make docs` runs it, with the built package on the path."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from whelp import _core

PAGE = Path(__file__).resolve().parents[1] / "docs" / "settings.md"
INTRODUCTION = """\
<!-- `make docs` writes this page from src/train/config/settings.inc and the model families. Edit those. -->

# Training settings

A setting has one name everywhere: `--batch-size 16` for `whelp train`, `batch_size=16` for `whelp.train` in Python, and
`batch_size = 16` in a TOML file. Flags override the `--config` file, which overrides the preset. Write
`--pack=false` to turn a switch off. An unknown name, a wrong type or a value out of range is refused.

```toml
model = "gpt2-char"
data = ["plays/", "sonnets.txt"]   # used if the command names none; paths start from this file's folder
batch_size = 32
grad_accum = 2
patience = 4
```

The defaults are those of training from scratch, with one of the presets in [recipes/](../recipes). Fine-tuning fits the
learning rate, the batch, the context and the number of steps to the model and the data. Only the settings marked ○ may
change on `--resume`. `--out`, `--config`, `--resume`, `--dry-run`, `--devices` and `--json` are not settings, so a TOML
file cannot hold them.
"""


def row(setting: Mapping[str, Any]) -> str:
    flag = setting["name"].replace("_", "-")
    mark = " ○" if setting["may_change_on_resume"] else ""
    cells = [f"`--{flag}`{mark}", setting["default_value"], setting["accepted_values"], setting["description"]]
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def page() -> str:
    text = INTRODUCTION
    for group, settings in itertools.groupby(_core.training_settings(), lambda setting: setting["group"]):
        text += f"\n## {group}\n\n| setting | default | values | meaning |\n|---|---|---|---|\n"
        text += "".join(map(row, settings))
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
