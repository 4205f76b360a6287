"""Registers a method or a learner with other constants, for a benchmark alone."""

import sys


def register_variant(registry: dict[str, str], name: str, base: type, **constants: object) -> None:
    attribute = name.title().replace(" ", "")
    setattr(sys.modules[__name__], attribute, type(attribute, (base,), constants))
    registry[name] = f"{__name__}:{attribute}"
