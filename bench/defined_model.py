"""whelp's side of the workload `nanogpt`: the model of examples/python/nanogpt.py, at gpt2-124m's sizes.

It prints what `whelp bench --json` does, which cannot take a model that is defined in Python.
"""

import argparse
import dataclasses
import importlib
import json
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "python" / "nanogpt.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", help="the folder that holds the package whelp")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--threads", type=int)
    for switch in ("recompute", "deterministic", "portable", "profile"):
        parser.add_argument(f"--{switch}", action="store_true")
    options = vars(parser.parse_args())

    sys.path.insert(0, options.pop("package"))
    definition = runpy.run_path(str(EXAMPLE))["NanoGPT"]
    result = importlib.import_module("whelp").bench("gpt2-124m", definition=definition, **options)
    print(json.dumps(dataclasses.asdict(result)))


if __name__ == "__main__":
    main()
