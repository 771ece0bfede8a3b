"""What ``patch`` did."""

from collections import defaultdict
from dataclasses import dataclass, field

NO_ACTIVATION_FOLLOWS = "no known activation follows it"
_MOST_ROWS = 20


@dataclass(frozen=True, repr=False)
class PatchReport:
    """Modules go by their names in ``model.named_modules()``.

    Printed, it has a row for each class and outcome, with the name of the first such module.
    """

    switched: tuple[str, ...]
    """All that now run our kernels, fused or not."""
    fused: dict[str, str]
    """The switched norms that are fused, each with its activation."""
    unfused: dict[str, str]
    """The other switched GroupNorms, and any norm that is kept from fusing, with the reason."""
    skipped: dict[str, str]
    """Those that were left as they are, each with the reason."""
    kinds: dict[str, str] = field(default_factory=dict)
    """What each of them is, which for a module is the name of its class."""
    advice: tuple[str, ...] = ()
    """Lines on what else would help this model."""

    def __repr__(self) -> str:
        outcomes = dict.fromkeys(self.switched, "switched")
        outcomes |= {name: f"fused with {kind}" for name, kind in self.fused.items()}
        outcomes |= {name: f"switched, not fused: {why}" for name, why in self.unfused.items()}
        outcomes |= {name: f"skipped: {why}" for name, why in self.skipped.items()}
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, outcome in outcomes.items():
            groups[self.kinds.get(name, ""), outcome].append(name)

        # What was left comes first, so that a cut does not hide it.
        rows = sorted(groups.items(), key=lambda row: (row[1][0] not in self.skipped, -len(row[1])))
        shown, cut = rows[:_MOST_ROWS], rows[_MOST_ROWS:]
        width = max((len(kind) for (kind, _), _ in shown), default=0)
        counts = len(self.switched), len(self.fused), len(self.skipped)
        lines = ["{} switched ({} fused), {} skipped".format(*counts)]
        for (kind, outcome), names in shown:
            example = (names[0] or "the model") + (", ..." if len(names) > 1 else "")
            lines.append(f"{len(names):5} {kind:{width}}  {outcome} ({example})")
        if cut:
            lines.append(f"{sum(len(names) for _, names in cut):5} more, in the report's fields")
        return "\n".join([*lines, *self.advice])
