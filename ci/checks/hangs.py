#!/usr/bin/env python3
"""Plants each cause of a hang on a real GPU and libnccl, from C and from PyTorch, and checks that
the harness names it. It needs a C compiler, PyTorch, and a library that lets ranks share a GPU."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

SCENES = Path(__file__).resolve().parents[2] / "fixtures/suites/hangs"
CAUSES: dict[str, str] = json.loads((SCENES / "causes.json").read_text())
SUITE = """
[[suite]]
name = "{name}"
kind = "programs"
library = {library}
timeout = "{seconds}s"
jobs = 6
[suite.env]
NCCL_MULTI_RANK_GPU_ENABLE = "1"
CUDA_DEVICE_MAX_CONNECTIONS = "2"
PYTHONDONTWRITEBYTECODE = ""
PYTHONPYCACHEPREFIX = {bytecode}
[suite.programs]
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("harness", type=Path)
    parser.add_argument("library", type=Path)
    parser.add_argument("--seconds", type=int, default=40, help="each test's timeout")
    parser.add_argument("--out", type=Path, help="where the run is kept")
    options = parser.parse_args()
    library = options.library.resolve()
    programs = {"c": ["./ranks"], "pytorch": [sys.executable, str(SCENES / "ranks.py")]}
    with tempfile.TemporaryDirectory() as folder:
        build = ["cc", "-g", "-pthread", str(SCENES / "ranks.c"), "-o", "ranks", str(library)]
        subprocess.run([*build, "-l:libcuda.so.1"], cwd=folder, check=True)
        config = ""
        for name, program in programs.items():
            paths = {"library": json.dumps(str(library)), "bytecode": json.dumps(f"{folder}/pyc")}
            config += SUITE.format(name=name, seconds=options.seconds, **paths)
            config += "".join(f"{scene} = {json.dumps([*program, scene])}\n" for scene in CAUSES)
        Path(folder, "harness.toml").write_text(config)
        command = [str(options.harness.resolve()), "run", "--jobs", "6", "--format", "json"]
        command += ["--out", str(options.out.resolve())] if options.out else []
        verdict = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)
    right = 0
    for test in verdict["tests"]:
        is_right = (test["message"] or "").endswith(f": {CAUSES[test['name']]}")
        right += is_right
        print("right" if is_right else "WRONG", test["suite"], test["name"], test["message"])
    return 0 if right == len(programs) * len(CAUSES) else 1


if __name__ == "__main__":
    sys.exit(main())
