"""Which rows a full bank gives up.

Half of a bank is its newest rows. The other half is its memory: labelled rows, and reliable
ones from any time, balanced over the classes. After a drift, those are what it knows best.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from acclimate.bank import Bank

_NEAR_DUPLICATE, _MEMORY, _RECENT, _PROTECTED = 0.0, 2.0, 4.0, 6.0


def limit_recent(capacity: int) -> int:
    return max(1, capacity // 2)


def limit_labels(capacity: int) -> int:
    return capacity // 2


def limit_awaited(capacity: int) -> int:
    """Rows that were drawn for an audit stay until they have a label."""
    return capacity // 8


def choose_evicted(bank: Bank, count: int, protected: Tensor) -> Tensor:
    """The `count` rows that are worth least. `protected` is a mask of rows that must stay."""
    latest_first = bank.last_posted.argsort(descending=True, stable=True)
    youth = torch.empty_like(bank.confidence)
    youth[latest_first] = torch.linspace(1, 0, len(bank), device=youth.device)

    recent = torch.zeros_like(protected)
    # The rows about to come are recent too.
    recent[bank.newest(limit_recent(bank.capacity))[count:]] = True
    # Whatever was just posted stays a while, even a duplicate, so that feedback can name it.
    recent[latest_first[: bank.capacity // 4]] = True

    remembered = ~(recent | bank.is_near_duplicate)
    worth = torch.where(recent, _RECENT + youth, _NEAR_DUPLICATE + youth)
    worth = torch.where(remembered, _MEMORY + _value_memories(bank, remembered), worth)
    return worth.masked_fill(protected, _PROTECTED).topk(count, largest=False).indices


def _value_memories(bank: Bank, remembered: Tensor) -> Tensor:
    """From 0 to 1: a row's reliability, less where its class has many better rows."""
    reliability = bank.reliability * remembered
    order = (2 * bank.answer.double() - reliability).argsort()
    classes = bank.answer[order]
    rank = torch.empty_like(order)
    rank[order] = torch.arange(len(order), device=order.device) - torch.searchsorted(
        classes, classes
    )
    # A class counts as far as its best row is reliable, so stray answers claim no share.
    fair_share = remembered.sum().clamp_min(1) / (reliability * (rank == 0)).sum().clamp_min(1)
    return reliability * 0.5 ** (rank / fair_share)
