"""Real models from the hub. A test that cannot get its model is skipped."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

TOKENIZER = ("*config.json", "tokenizer.json", "vocab.json", "merges.txt")
MODEL = ("*.json", "*.txt", "model.safetensors")


def downloaded(name, files=MODEL):
    try:
        return Path(snapshot_download(name, allow_patterns=list(files), ignore_patterns="*/*"))
    except OSError as error:
        pytest.skip(f"needs {name}, which could not be downloaded: {error}")
