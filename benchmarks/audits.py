"""Simulates audits, and prints the table of docs/proof.md. It needs no images."""

from dataclasses import dataclass

import click
import numpy as np
import torch

from acclimate.bank import Bank
from acclimate.engines.encoder import Encoded
from acclimate.options import BANK_CAPACITY
from acclimate.signals.audit import Audit
from benchmarks.results import start_workers
from benchmarks.tables import format_table

_IMAGES, _TRIALS = 1000, 200
_LABELS_A_LOOK, _COUNTED_AT = 5, (30, 60, 100)


@dataclass(frozen=True)
class Changes:
    """In per cent of all the answers."""

    fixed: int
    broken: int
    futile: int
    """Changed from one wrong class to another."""


_SCENARIOS = [
    Changes(16, 1, 1),
    Changes(18, 3, 4),
    Changes(20, 5, 10),
    Changes(25, 10, 15),
    Changes(45, 5, 15),
    Changes(8, 3, 2),
    Changes(10, 10, 5),
    Changes(3, 18, 4),
]


def _audit(changes: Changes, seed: int) -> list[bool]:
    """Whether any look missed the truth; whether any saw harm; and when the sign was settled."""
    # The source always says class 0.
    pairs = [(1, 1)] * changes.fixed + [(1, 0)] * changes.broken + [(1, 2)] * changes.futile
    pairs += [(0, 0)] * (100 - len(pairs))
    adapted, truth = np.random.default_rng(seed).permutation(pairs * (_IMAGES // 100)).T
    bank, features = Bank(BANK_CAPACITY), torch.ones(_IMAGES, 1)
    logits = torch.eye(3)[[0] * _IMAGES]
    rows = bank.add(Encoded(list(map(str, range(_IMAGES))), logits, features, features))
    bank.note_adapted(rows, torch.tensor(adapted), features[:, 0])
    gain, has_missed, saw_harm, is_settled, settled = (
        (changes.fixed - changes.broken) / 100,
        False,
        False,
        False,
        [],
    )
    while bank.label_count < _COUNTED_AT[-1]:
        bank.set_labels({str(row): int(truth[row]) for row in Audit(bank).draw(_LABELS_A_LOOK)})
        measured = (audit := Audit(bank)).measure(())
        assert measured
        assert measured.gain
        has_missed |= not measured.gain.low <= gain <= measured.gain.high
        saw_harm |= bool(audit.find_harm(0, None))
        is_settled |= measured.gain.low > 0 or measured.gain.high < 0
        settled += [is_settled] * (bank.label_count in _COUNTED_AT)
    return [not has_missed, *settled, saw_harm]


def _simulate(changes: Changes) -> list[str]:
    shares = np.mean([_audit(changes, seed) for seed in range(_TRIALS)], 0)
    changed = changes.fixed + changes.broken + changes.futile
    described = [f"{changes.fixed - changes.broken:+}", *map(str, (changed, changes.broken))]
    return [*described, *(f"{share:.0%}" for share in shares)]


@click.command()
def main() -> None:
    with start_workers() as workers:
        rows = list(workers.map(_simulate, _SCENARIOS))
    settled = [f"settled by {count}" for count in _COUNTED_AT]
    columns = ["gain", "changed", "broken", "held at every look", *settled, "harm declared"]
    click.echo(format_table(columns, rows))


if __name__ == "__main__":
    main()
