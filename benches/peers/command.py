"""Runs the command line."""

import json
import subprocess
from pathlib import Path
from typing import Any


def ours(program: Path, *arguments: object) -> dict[str, Any]:
    """What `candle-sparse ARGUMENTS --json` prints, on the CPU."""
    line = [str(program), *map(str, arguments), "--device", "cpu", "--json"]
    return dict(json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout))
