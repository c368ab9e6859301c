"""Python in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def start_python(program, **environment):
    """A variable set to None is removed."""
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    merged = {
        name: str(value)
        for name, value in (os.environ | {"PYTHONPATH": paths} | environment).items()
        if value is not None
    }
    command = [sys.executable, "-c", textwrap.dedent(program)]
    return subprocess.Popen(command, env=merged, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def output_of(process):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run_python(program, **environment):
    return output_of(start_python(program, **environment))
