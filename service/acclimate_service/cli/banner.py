"""Says what is served, so that wrong weights or wrong preprocessing are seen at the start."""

import json

from acclimate import ModelInfo

_OUTPUTS = {
    "logits": "logits; confidences are their softmax",
    "probabilities": "probabilities, reported as they are",
    "sigmoid": "sigmoid scores, reported as they are",
    "sigmoid logits": "logits; confidences are their sigmoid",
}
_LABELS_SHOWN = 5


def describe_model(info: ModelInfo) -> str:
    names = [f"{at} {name!r}" for at, name in enumerate(info.labels[:_LABELS_SHOWN])]
    assumed = ", ".join(info.assumed_preprocessing)
    engine, *others = info.engines
    if info.shadow_engine not in ("", engine):
        engine += f"; in shadow mode, {info.shadow_engine}"
    rows = [
        ("model", info.model),
        ("weights", info.weights),
        ("classes", ", ".join(names + ["..."] * (len(info.labels) > _LABELS_SHOWN))),
        ("preprocessing", info.preprocessing and json.dumps(info.preprocessing)),
        ("", assumed and f"Defaults, so check them against your training: {assumed}"),
        ("bit depth", info.bit_depth),
        ("bands", ",".join(map(str, info.bands or ()))),
        ("outputs", _OUTPUTS.get(info.outputs, info.outputs)),
        ("engine", engine),
        *(("extractor", f"{n} in {each}") for n, each in zip(info.generic, others, strict=True)),
        ("reference", info.reference),
    ]
    return "".join(f"  {title:<14} {value}\n" for title, value in rows if value)
