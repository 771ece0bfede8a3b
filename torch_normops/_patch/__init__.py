"""Switches the modules of an existing model over, and back.

A module gets a ``forward`` bound on the instance, keeps its class, and still computes what it did.
It is the parent that fuses a norm with its activation, deciding on each call, so the two stay right
when they are called alone, shared, replaced or given hooks later.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from torch.nn import GroupNorm, Module

from torch_normops._patch import forwards, language, methods, pairs
from torch_normops._patch.report import NO_ACTIVATION_FOLLOWS, PatchReport

__all__ = ["PatchReport", "patch", "unpatch"]


class Pipeline(Protocol):
    """Such as those of diffusers."""

    @property
    def components(self) -> Mapping[str, Any]: ...


def patch(model: Module | Pipeline, *, loss: bool = False, sampling: bool = False) -> PatchReport:
    """Switches the norms and softmaxes of a model or a pipeline in place, and reports what it did.

    A norm of another library is switched if a probe shows that it computes one of our formulas. A
    norm is fused with the activation after it where that is provably the same computation.
    Classes, parameters, buffers, hooks and the state dict are left as they are.

    A causal language model of transformers also gets our cross-entropy. With ``loss=True`` it
    builds no logits when it is given ``labels`` in training mode, and returns ``logits=None``. With
    ``sampling=True``, ``generate`` draws from the same distribution without a sort, but a seed
    gives other tokens. Both stay on until ``unpatch``.

    >>> model = torch.nn.Sequential(torch.nn.GroupNorm(2, 4), torch.nn.SiLU(), torch.nn.Softmax(1))
    >>> torch_normops.patch(model)
    2 switched (1 fused), 0 skipped
        1 GroupNorm  fused with silu (0)
        1 Softmax    switched (2)
    """
    names = _named_modules("patch", model)
    for keyword, value in (("loss", loss), ("sampling", sampling)):
        if not isinstance(value, bool):
            raise TypeError(f"patch: {keyword} must be True or False, but got {value!r}")
    return _with_language_models(_patch_layers(names), names, loss, sampling)


def _patch_layers(names: dict[Module, str]) -> PatchReport:
    switched, skipped, kinds = {}, {}, {}
    for module, name in names.items():
        if (outcome := forwards.for_layer(module)) is None:
            continue
        kinds[name] = type(module).__name__
        if isinstance(outcome, str):
            skipped[name] = outcome
        else:
            methods.switch_on(module, outcome)
            switched[module] = name

    fused = {}
    unfused = {
        name: NO_ACTIVATION_FOLLOWS
        for module, name in switched.items()
        if isinstance(module, GroupNorm)
    }
    for parent in names:
        for norm, activation in forwards.neighbours(parent):
            if norm not in switched or (kind := pairs.activation_of(activation)) is None:
                continue
            outcome = forwards.for_parent(parent)
            if isinstance(outcome, str):
                unfused[switched[norm]] = outcome
            elif reason := pairs.obstacle(norm, activation, kind.name):
                unfused[switched[norm]] = reason
            else:
                methods.switch_on(parent, outcome)
                fused[switched[norm]] = kind.name
    unfused = {name: reason for name, reason in unfused.items() if name not in fused}
    return PatchReport(tuple(switched.values()), fused, unfused, skipped, kinds)


def _with_language_models(
    report: PatchReport, names: dict[Module, str], loss: bool, sampling: bool
) -> PatchReport:
    switched, skipped, kinds = [*report.switched], {**report.skipped}, {**report.kinds}
    advice = []
    models = [module for module in names if language.library.can_generate(module)]
    for model in models:
        survey = language.Survey(model, loss, sampling)
        methods.switch_language_on(model, survey.parts)
        for part, obstacle in survey.obstacles.items():
            name = f"{names[model]}.{language.ATTRIBUTES[part]}".removeprefix(".")
            if not survey.wanted[part]:
                advice += [] if obstacle else [language.ADVICE[part]]
                continue
            kinds[name] = part
            if obstacle:
                skipped[name] = obstacle
            else:
                switched.append(name)
    if (loss or sampling) and not models:
        advice.append(language.NO_MODEL)
    advice = list(dict.fromkeys(advice))
    return replace(
        report, switched=tuple(switched), skipped=skipped, kinds=kinds, advice=tuple(advice)
    )


def unpatch(model: Module | Pipeline) -> None:
    """Gives every module that ``patch`` switched its own methods back."""
    for module in _named_modules("unpatch", model):
        methods.switch_off(module)


def _named_modules(function: str, model: object) -> dict[Module, str]:
    """In a pipeline, each name starts with that of its component."""
    roots = {"": model} if isinstance(model, Module) else getattr(model, "components", None)
    if not isinstance(roots, Mapping):
        raise TypeError(
            f"{function}: model must be a torch.nn.Module, or a pipeline with components, "
            f"but got {type(model).__name__}"
        )
    seen: set[Module] = set()
    return {
        module: name
        for prefix, root in roots.items()
        if isinstance(root, Module)
        for name, module in root.named_modules(seen, prefix)
    }
