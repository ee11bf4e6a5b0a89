"""Runs the command line."""

import json
import subprocess
from pathlib import Path
from typing import Any


def ours(program: Path, *arguments: object, device: str = "cpu") -> Any:
    """What `candle-sparse ARGUMENTS --json` prints."""
    line = [str(program), *map(str, arguments), "--device", device, "--json"]
    return json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
