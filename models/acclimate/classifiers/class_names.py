"""Class names from a model's config, with ImageNet's other names where they apply."""

from collections.abc import Mapping, Sequence
from typing import Any

from timm.data import ImageNetInfo, infer_imagenet_subset

from acclimate.classifiers.labels import Labels


def read_timm_labels(config: Mapping[str, Any], classes: int) -> Labels | None:
    names = config.get("label_names")
    if names and len(names) == classes:
        names = _list_by_index(names) if isinstance(names, Mapping) else names
        descriptions = config.get("label_descriptions")
        if isinstance(descriptions, dict):
            return Labels(names, [[descriptions.get(name, name)] for name in names])
        return Labels(names)
    return _find_imagenet(classes)


def read_transformers_labels(id2label: Mapping[Any, str]) -> Labels:
    return add_aliases(_list_by_index(id2label))


def add_aliases(names: Sequence[str]) -> Labels:
    if imagenet := _find_imagenet(len(names)):
        pairs = list(zip(names, imagenet.names, imagenet.aliases, strict=True))
        # Copies of the list differ in a few spellings.
        if sum(
            name.split(",")[0].replace("_", " ").lower() == short.lower()
            for name, short, _ in pairs
        ) > 0.9 * len(names):
            return Labels(names, [[short, *others] for _, short, others in pairs])
    return Labels(names)


def _list_by_index(names: Mapping[Any, str]) -> list[str]:
    return [names[key] for key in sorted(names, key=int)]


def _find_imagenet(classes: int) -> Labels | None:
    subset = infer_imagenet_subset({"num_classes": classes})
    if not subset:
        return None
    imagenet = ImageNetInfo(subset)
    described = {id_: imagenet.label_name_to_description(id_) for id_ in imagenet.label_names()}
    return Labels(
        [words.split(", ")[0] for words in described.values()],
        [[id_, words, *words.split(", ")[1:]] for id_, words in described.items()],
    )
