"""What ``patch`` did."""

from dataclasses import dataclass


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Modules go by their names in ``model.named_modules()``. Print it for one line on each."""

    switched: tuple[str, ...]
    """All that now run our kernels, fused or not."""
    fused: dict[str, str]
    """The switched GroupNorms that are fused, each with its activation."""
    unfused: dict[str, str]
    """The other switched GroupNorms, each with the reason."""
    skipped: dict[str, str]
    """Those that were left as they are, each with the reason."""

    def __repr__(self) -> str:
        outcomes = dict.fromkeys(self.switched, "switched")
        outcomes |= {name: f"fused with {kind}" for name, kind in self.fused.items()}
        outcomes |= {name: f"switched, not fused: {why}" for name, why in self.unfused.items()}
        outcomes |= {name: f"skipped: {why}" for name, why in self.skipped.items()}
        width = max(map(len, outcomes), default=0)
        lines = [f"  {name or '(model)':{width}}  {outcome}" for name, outcome in outcomes.items()]
        counts = len(self.switched), len(self.fused), len(self.skipped)
        return "\n".join(["{} switched ({} fused), {} skipped".format(*counts), *lines])
