"""Reads the Dockerfile, so that its steps can be run with no Docker engine."""

import json
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]


def read_steps(target):
    """The target's (instruction, arguments), after those of the stages that it is built on."""
    stages, steps = {}, []
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        instruction, _, arguments = line.partition(" ")
        if instruction == "FROM":
            parent, _, name = arguments.split()
            steps = stages[name] = list(stages.get(parent, []))
        elif instruction.isupper():
            steps.append((instruction, arguments))
    return stages[target]


def read_environment(target):
    lines = [arguments for instruction, arguments in read_steps(target) if instruction == "ENV"]
    return dict(pair.split("=", 1) for line in lines for pair in shlex.split(line))


def read_command(target, instruction):
    """Of CMD or HEALTHCHECK."""
    arguments = dict(read_steps(target))[instruction]
    return json.loads(arguments[arguments.index("[") :])
