"""A verdict as data. `verdict.py` computes it, and `verdict_text.py` renders it."""

from dataclasses import dataclass
from enum import StrEnum, auto

CONFIDENCE_LEVEL = 0.9
"""Of the interval in a `ScoreChange`."""

MIN_CHANGE = 1.0
"""A smaller change of AP50, or of the agreement score, does not matter."""

MIN_CLASS_OBJECTS = 5
"""The number of labelled objects from which the labels measure a class."""


class Decision(StrEnum):
    """Which model to use."""

    ADOPT = auto()
    KEEP_ORIGINAL = auto()
    INCONCLUSIVE = auto()


class Basis(StrEnum):
    """What was measured: AP50 on labelled images, a label-free score, or nothing."""

    LABELLED = auto()
    LABEL_FREE = auto()
    NONE = auto()


class Reason(StrEnum):
    """Why a decision was made. `verdict_text.py` has a sentence for each."""

    BETTER = auto()
    WORSE = auto()
    NO_CLEAR_CHANGE = auto()
    NEGLIGIBLE_CHANGE = auto()
    TOO_FEW_IMAGES = auto()
    REGRESSION = auto()
    HARMS_DOMAIN = auto()
    NO_SOURCE = auto()
    UNEDITED_LABELS = auto()
    NO_BASELINE = auto()
    NOT_SCORED = auto()
    COLLAPSED = auto()
    BASELINE_COLLAPSED = auto()
    DIFFERENT_IMAGES = auto()


class RegressionType(StrEnum):
    """The regression check that failed."""

    BOX_SIZE = auto()
    RESTYLED_SOURCE = auto()
    LOST_CLASS = auto()
    FALSE_POSITIVES = auto()
    EMPTY_IMAGES = auto()
    AGREEMENT = auto()


@dataclass(frozen=True)
class Regression:
    """A failed regression check.

    Attributes:
        type: the check.
        class_id: the affected class, or None if the check covers all classes.
        ratio: the checked quantity of the candidate, divided by its reference value.
    """

    type: RegressionType
    class_id: int | None = None
    ratio: float = 0.0


@dataclass(frozen=True)
class ScoreChange:
    """A score of both models, with a 90% interval for the difference on the whole domain.

    `num_distinct_images` counts each group of near-duplicates once.
    """

    before: float
    after: float
    interval: tuple[float, float]
    num_images: int
    num_distinct_images: int

    @property
    def difference(self) -> float:
        return self.after - self.before


@dataclass(frozen=True)
class ClassResult:
    """What the labels show of one class. The AP50 values are None if it has no labelled object."""

    class_id: int
    num_objects: int
    ap50_before: float | None = None
    ap50_after: float | None = None

    @property
    def is_measured(self) -> bool:
        """Whether the class has enough labelled objects to do without label-free checks."""
        return self.num_objects >= MIN_CLASS_OBJECTS


@dataclass(frozen=True)
class Verdict:
    """Whether a candidate is better than the baseline, overall or on one domain.

    Attributes:
        decision: the result.
        basis: what `change` measures.
        reasons: why, the decisive reason first.
        change: the measurement, unless `basis` is `NONE`.
        regressions: the failed regression checks.
        classes: an entry for each class of the model, if `basis` is `LABELLED`.
        targets: the verdict on each target. Only the overall verdict has these.
        source: the verdict on the source hold-out, if that is retained. Likewise.
        name: the name of the domain, or "" for the overall verdict.
        is_retained: whether the domain only needs to get no worse.
        uses_consensus: whether a label-free `change` is that of the AP50 against the consensus of a
            teacher and the baseline. Otherwise it is that of the agreement score.
    """

    decision: Decision
    basis: Basis
    reasons: tuple[Reason, ...]
    change: ScoreChange | None = None
    regressions: tuple[Regression, ...] = ()
    classes: tuple[ClassResult, ...] = ()
    targets: tuple["Verdict", ...] = ()
    source: "Verdict | None" = None
    name: str = ""
    is_retained: bool = False
    uses_consensus: bool = False

    @property
    def is_adopted(self) -> bool:
        return self.decision is Decision.ADOPT

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.change.interval if self.change else None

    @property
    def harmed_domains(self) -> tuple["Verdict", ...]:
        """The verdicts among `targets` and `source` on which the candidate may be worse."""
        domains = (*self.targets, self.source) if self.source else self.targets
        return tuple(domain for domain in domains if domain.shows_harm or domain.has_lower_score)

    @property
    def has_lower_score(self) -> bool:
        """Whether the score fell by more than `MIN_CHANGE`, significantly or not."""
        return self.change is not None and self.change.difference < -MIN_CHANGE

    @property
    def shows_harm(self) -> bool:
        """Whether the candidate is clearly worse, or fails a regression check, on any domain."""
        if any(domain.shows_harm for domain in (*self.targets, self.source) if domain):
            return True
        if Reason.BASELINE_COLLAPSED in self.reasons:
            return False
        return self.decision is Decision.KEEP_ORIGINAL or bool(self.regressions)
