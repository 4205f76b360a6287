"""Carries a stored stream over to another model: its labels, settings and generic features.

No pixels are stored, so the new model has no outputs for the old images. They stay in the bank to
hold their labels, and are no evidence otherwise.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from acclimate.bank import OF_NO_CLASS, Bank, State
from acclimate.bank.answer_log import AnswerLog
from acclimate.classifiers.labels import Labels
from acclimate.errors import LabelError
from acclimate.options import NO_LEARNER, UNKNOWN
from acclimate.streams.class_settings import ClassSettings
from acclimate.streams.factory import StreamFactory
from acclimate.streams.journal import decode_parts
from acclimate.streams.labelling import Labelling
from acclimate.streams.snapshot import Snapshot
from acclimate.streams.stream import Stream


def carry_over(
    name: str,
    parts: Mapping[str, bytes],
    factory: StreamFactory,
    former_names: Mapping[int, str],
    renames: Mapping[str, str],
) -> Stream:
    """`former_names` are the old model's classes, and `renames` gives some of them new names."""
    state, source = decode_parts(parts, factory.bank_device), factory.source
    head, labelling = state["head"][0], _open_labelling(state)
    former, bank = _name_classes(head, former_names), labelling.bank
    known = ClassSettings.load(len(former), head.get("class_settings", {}))
    used = {label for _, _, label in labelling.list_labels() if label >= 0} | known.list_named()
    moves = {at: _match(former.get(at), source.labels, renames) for at in sorted(used)}
    labelling.renumber_late(moves)
    bank.carry_over(moves, len(source.labels), source.width)

    notes, tensors = bank.state_dict()
    notes = head | notes | {"images": 0, "changed": 0, "steps": 0, "rollbacks": 0}
    notes["class_settings"] = _carry_settings(known, moves, len(source.labels))
    notes["label_names"] = dict(enumerate(source.labels.names))
    if source.black_box:
        notes["learning"] = head["learning"] | {"learner": NO_LEARNER}
        if factory.lacks_features_for(head["method"]):
            notes["chosen"] = [each for each in head["chosen"] if each != "method"]
    carried: dict[str, State] = {"head": (notes, tensors | {"advantages": torch.empty(0)})}
    carried |= labelling.log.state_dict()
    (stream := factory.create(name)).load_state_dict(carried)
    if Snapshot.is_in(state):
        stream.configure({"frozen": True})
    return stream


def read_labels(
    parts: Mapping[str, bytes], former_names: Mapping[int, str]
) -> dict[str, str | int]:
    """A stored stream's labels by image id, each as its class's name where that is known."""
    state = decode_parts(parts, torch.device("cpu"))
    names = _name_classes(state["head"][0], former_names) | {OF_NO_CLASS: UNKNOWN}
    counts = Counter(names.values())
    return {
        id_: names[at] if counts[names.get(at, "")] == 1 else at
        for id_, _, at in _open_labelling(state).list_labels()
    }


def _name_classes(head: Mapping[str, Any], former_names: Mapping[int, str]) -> dict[int, str]:
    return {**former_names, **{int(at): name for at, name in head.get("label_names", {}).items()}}


def _open_labelling(state: Mapping[str, State]) -> Labelling:
    (head, tensors), labelling = state["head"], Labelling(Bank(1), AnswerLog(1))
    labelling.bank.load_state_dict(
        head, {n: each for n, each in tensors.items() if n != "advantages"}
    )
    labelling.log.load_state_dict(state)
    return labelling


def _match(name: str | None, labels: Labels, renames: Mapping[str, str]) -> int:
    if name is None:
        raise LabelError(
            "the store does not hold its classes' names: serve it once with the old model"
        )
    if labels.is_unknown(new := renames.get(name, name)):
        return OF_NO_CLASS
    if len(matches := labels.find_name(new)) == 1:
        return matches[0]
    try:
        # Only the user's own word may be taken for an index.
        if name in renames:
            return labels.index(new)
    except LabelError as error:
        raise LabelError(f"in --rename, {error}") from None
    raise LabelError(
        f"it uses the class {name!r}, and the new model has {len(matches)} of that name: "
        f"give --rename '{name}=NEW', where NEW may be unknown"
    )


def _carry_settings(known: ClassSettings, moves: Mapping[int, int], count: int) -> dict[str, Any]:
    classes = sorted({moves[at] for at in known.classes} - {OF_NO_CLASS})
    priors, costs = dict[int, float](), dict[int, float]()
    for at, new in moves.items():
        if at in known.priors and new >= 0:
            priors[new] = priors.get(new, 0) + known.priors[at]
        if at in known.costs and new >= 0:
            costs[new] = max(costs.get(new, 0), known.costs[at])
    if known.classes and len(classes) < 2:
        raise LabelError("its setting `classes` would have under two left: change that first")
    if priors and len(known.priors) == len(known.classes or range(known.count)):
        # They leave no share, so an added class is taken to be as rare as the rarest.
        priors = dict.fromkeys(classes or range(count), min(priors.values())) | priors
    return ClassSettings(count, classes, priors, costs).save()
