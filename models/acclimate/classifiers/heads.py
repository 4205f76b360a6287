"""Rebuilds the layers that a fine-tuning replaced, from the names and shapes of their weights."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from itertools import pairwise

from torch import Tensor, nn

from acclimate.errors import ModelError

type Weights = Mapping[str, Tensor]

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "leaky_relu": nn.LeakyReLU,
    "hardswish": nn.Hardswish,
    "tanh": nn.Tanh,
    "none": nn.Identity,
}
_KNOWN = tuple(_ACTIVATIONS.values())


def select(weights: Weights, prefix: str) -> dict[str, Tensor]:
    return {n.removeprefix(prefix): each for n, each in weights.items() if n.startswith(prefix)}


def fit_first_layer(module: nn.Module, weights: Weights) -> None:
    """For a model that takes another number of channels."""
    layers = ((n, each) for n, each in module.named_modules() if isinstance(each, nn.Conv2d))
    name, layer = next(layers, ("", None))
    found = weights.get(f"{name}.weight")
    if layer and found is not None and found.shape[2:] == layer.weight.shape[2:]:
        layer.in_channels = found.shape[1]
        layer.weight = nn.Parameter(layer.weight[:, :1].repeat(1, found.shape[1], 1, 1))


def fit_head(layer: nn.Module, weights: Weights, activation: str | None) -> nn.Module:
    """`layer`, or what takes its place. `weights` are named from there."""
    for name, step in layer.named_children() if activation else ():
        if isinstance(step, _KNOWN):
            layer.set_submodule(name, _ACTIVATIONS[activation or ""]())
    if not weights or _list_shapes(layer.state_dict()) == _list_shapes(weights):
        return layer
    if "weight" in weights:
        return _build_layer(weights)
    children = defaultdict[str, dict[str, Tensor]](dict)
    for name, each in weights.items():
        child, _, rest = name.partition(".")
        children[child][rest] = each
    own = {n: _list_shapes(c.state_dict()) for n, c in layer.named_children() if c.state_dict()}
    if own.keys() != children.keys():
        return _build_sequence(children, activation)
    *kept, last = own
    if any(own[name] != _list_shapes(children[name]) for name in kept):
        return _build_sequence(children, activation)
    layer.set_submodule(last, fit_head(layer.get_submodule(last), children[last], activation))
    return layer


def name_activation(head: nn.Module) -> str | None:
    """Of its last hidden layer, if it has one."""
    found = [
        name for each in head.modules() for name, kind in _ACTIVATIONS.items() if type(each) is kind
    ]
    return (
        found[-1] if found and sum(isinstance(e, nn.Linear) for e in head.modules()) > 1 else None
    )


def _build_sequence(children: Mapping[str, Weights], activation: str | None) -> nn.Module:
    """A layer with no weights leaves only a gap in the numbers. After a hidden layer, the first
    gap is taken for its activation, and any other for dropout.
    """
    is_numbered = all(map(str.isdecimal, children))
    names = sorted(children, key=int) if is_numbered else list(children)
    layers = OrderedDict[str, nn.Module](flatten=nn.Flatten())
    is_due = False
    for name, following in pairwise([*names, ""]):
        layers[name] = _build_layer(children[name])
        is_due |= isinstance(layers[name], nn.Linear)
        if not (is_due and following):
            continue
        is_linear_next = isinstance(_build_layer(children[following]), nn.Linear)
        if int(following) > int(name) + 1 if is_numbered else is_linear_next:
            layers[f"activation_after_{name}"], is_due = _ACTIVATIONS[activation or "relu"](), False
    return nn.Sequential(layers)


def _build_layer(weights: Weights) -> nn.Module:
    has_bias = "bias" in weights
    match getattr(weights.get("weight"), "shape", None):
        case (outputs, inputs):
            return nn.Linear(inputs, outputs, has_bias)
        case (outputs, inputs, 1, 1):
            return nn.Conv2d(inputs, outputs, 1, bias=has_bias)
        case (width,) if has_bias:
            return nn.BatchNorm1d(width) if "running_mean" in weights else nn.LayerNorm(width)
    raise ModelError(
        f"The checkpoint's head has a layer that cannot be rebuilt from {', '.join(weights)}: "
        "save the whole model with torch.export, and give that file as the model."
    )


def _list_shapes(weights: Weights) -> dict[str, object]:
    return {name: getattr(each, "shape", None) for name, each in weights.items()}
