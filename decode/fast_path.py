"""Replaces calls into transformers with faster code, but only while both give the same results.

Comparing results is not enough, since a user's edit may start as an identity or act only in
training. So each call also checks that Florence-2's layers are as transformers built them.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn

# The error allowed in a forward pass, relative to the norm of its result.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
LIBRARIES = ("torch.", "transformers.", "peft.")

# An object, a method's name, and a function of the original method and its arguments.
Override = tuple[Any, str, Callable[..., Any]]

noted: set[str] = set()


class Disagreement(Exception):
    """The fast code would give other results than the plain call."""


class Replaced:
    """A method that `overriding` has replaced."""

    def __init__(self, function: Callable[..., Any], plain: Callable[..., Any]) -> None:
        self.function = function
        self.__wrapped__ = plain  # so that `inspect` finds its signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self.__wrapped__, *args, **kwargs)


@contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    """Override these methods for the duration of the block."""
    before = []
    try:
        for owner, name, function in overrides:
            attributes = owner.__dict__
            before.append((attributes, name, attributes.get(name)))
            attributes[name] = Replaced(function, getattr(owner, name))
        yield
    finally:
        for attributes, name, own in reversed(before):
            del attributes[name]
            if own is not None:
                attributes[name] = own


def note(fact: str, cause: str) -> None:
    """Log each fact only once in a process."""
    if fact not in noted:
        noted.add(fact)
        logging.getLogger("crossvl").warning(f"note: {fact} ({cause})")


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]


def hook_count(module: nn.Module) -> int:
    forward = len(module._forward_pre_hooks) + len(module._forward_hooks)
    return forward + len(module._backward_pre_hooks) + len(module._backward_hooks)


def is_stock_method(module: nn.Module, name: str) -> bool:
    """Whether the method is still the library's own, apart from our overrides."""
    method = getattr(module, name)
    while isinstance(method, Replaced):
        method = method.__wrapped__
    source = getattr(method, "__globals__", {}).get("__name__", "")
    return getattr(method, "__self__", None) is module and source.startswith(LIBRARIES)


class Layer(NamedTuple):
    kind: type
    settings: dict[str, Any]  # its numbers, such as a dropout rate
    parameters: list[str]

    def describes(self, module: nn.Module) -> bool:
        has_settings = self.settings.items() <= vars(module).items()
        return type(module) is self.kind and has_settings and own_names(module) == self.parameters


def own_names(module: nn.Module) -> list[str]:
    return [name for name, parameter in module._parameters.items() if parameter is not None]


def stock_layers(florence: Any) -> dict[str, Layer]:
    """The layers of an unmodified model with the same configuration."""
    with torch.device("meta"):
        stock = transformers.Florence2ForConditionalGeneration(florence.config)
    layers = {}
    for name, module in stock.named_modules():
        settings = {}
        for key, value in vars(module).items():
            if isinstance(value, int | float) and not key.startswith(("_", "training")):
                settings[key] = value
        layers[name] = Layer(type(module), settings, own_names(module))
    return layers


def check_close(what: str, ours: Tensor, plain: Tensor, exact: Tensor, tolerance: float) -> None:
    """In half precision, the two paths round differently. So both are compared with `exact`, the
    plain call in fp32, and ours may have three times the plain call's error."""
    exact = exact.float()
    error = (ours.float() - exact).norm()
    limit = 3 * (plain.float() - exact).norm() + tolerance * exact.norm()
    if limit.isfinite() and not error <= limit:
        raise Disagreement(f"{what} would be off by {error / exact.norm():.1%}")


def check_result(what: str, ours: Tensor, plain: Callable[[], Tensor]) -> None:
    """`check_close` for a forward pass under the caller's autocast."""
    rounded = exact = plain()
    if torch.is_autocast_enabled(ours.device.type):
        with torch.autocast(ours.device.type, enabled=False):
            exact = plain()
    check_close(what, ours, rounded, exact, TOLERANCE[exact.dtype])


class FastPath:
    """Switches one network's fast code on or off. Once it is off, it stays off."""

    def __init__(self, florence: Any, on: bool = True) -> None:
        self.florence = florence
        self.on = on
        self.stock = stock_layers(florence) if on else {}
        self.checked: set[str] = set()  # the overrides whose results have been compared

    def override(self, part: str, method: str, fast: Callable[..., Any]) -> Override:
        """An override in which `fast` replaces a method of Florence-2's submodule `part`."""
        owner = self.florence.get_submodule(part)

        def call(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.on:
                try:
                    self.check_layers(part)
                    if not is_stock_method(owner, method):
                        raise Disagreement(f"Florence-2's {method} is replaced")
                    return fast(plain, *args, **kwargs)
                except (Disagreement, TypeError) as cause:  # or an argument that `fast` lacks
                    self.turn_off(cause)
            return plain(*args, **kwargs)

        return owner, method, call

    def check_layers(self, part: str) -> None:
        """LoRA's adapters do not count as an edit, since the fast code applies them too."""
        for name, module in self.florence.get_submodule(part).named_modules(prefix=part):
            is_lora = ".lora_" in name or type(module).__module__.startswith("peft.")
            stock = self.stock.get(name.removesuffix(".base_layer"))
            is_stock = is_lora or (stock is not None and stock.describes(module))
            if not is_stock or hook_count(module) or not is_stock_method(module, "forward"):
                layer = f"florence.{name}".rstrip(".")
                raise Disagreement(f"{layer} is hooked, replaced or edited")

    def turn_off(self, cause: Exception) -> None:
        self.on = False
        note("the fast path is off, and plain transformers runs instead", one_line(cause))
