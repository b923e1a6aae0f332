"""The survey: a domain-shift estimate that is made before training, without target labels.

Checkpoints and plan.json store these types. `field(name=...)` pins the stored key of a field.
"""

from typing import Any

from msgspec import Struct, convert, field, to_builtins

_SCALE_TOLERANCE = 1.15  # about the relative error of an estimated scale


class Shift(Struct, frozen=True):
    """How one target differs from the source. The default is a target that was not measured.

    Attributes:
        scale: the size of the target's objects divided by that of the source's.
        class_scales: `scale` for each class, or None for a class that is rarely detected.
        detections_per_image: for each class, at the image size of the highest confidence.
        appearance_z_scores: the difference from the source in "brightness" and the other
            appearance statistics, in standard deviations between images.
    """

    scale: float = 1.0
    class_scales: list[float | None] = []
    detections_per_image: list[float] = field(default_factory=list, name="objects")
    appearance_z_scores: dict[str, float] = field(default_factory=dict, name="look_gaps")

    def get_class_scale(self, class_id: int) -> float:
        """Return the scale of the class `class_id`, or `scale` if it is unknown."""
        if not self.class_scales:
            return self.scale
        return self.class_scales[class_id] or self.scale

    @property
    def appearance_shift(self) -> float:
        """A score from 0, for the source's appearance, to 1, for a clearly different one.

        It rises linearly as the largest absolute z-score goes from 0.75 to 1. Samples of 48 images
        give each z-score a standard error of 0.2, so a slight shift of 0.5 stays below that range.
        Self-training on such a target only multiplies the model's false positives. The score is 1
        if the appearance was not measured.
        """
        largest_z_score = max(map(abs, self.appearance_z_scores.values()), default=1)
        return min(max(4 * largest_z_score - 3, 0), 1)


class Survey(Struct, frozen=True):
    """The result of `da_det.take_survey`. Methods read it as `self.survey`.

    Attributes:
        shifts: one for each target.
        source_detections_per_image: for each class. Empty without a source.
        source_labels_per_image: the mean number of labelled objects in a source image.
        small_object_size: the lower quartile of the source's box sizes, in training pixels.
        missing_classes: the initial model's classes of which the source has no annotation.
    """

    shifts: list[Shift] = field(default_factory=lambda: [Shift()])
    source_detections_per_image: list[float] = field(default_factory=list, name="source_objects")
    source_labels_per_image: float = field(default=0.0, name="source_labels")
    small_object_size: float = field(default=0.0, name="small_object")
    missing_classes: list[int] = []

    @property
    def appearance_shift(self) -> float:
        """The largest `Shift.appearance_shift` of any target."""
        return max(shift.appearance_shift for shift in self.shifts)

    def get_shift(self, domain: int) -> Shift:
        """Return the shift of a target image's `domain`, which is 1-based."""
        return self.shifts[min(domain, len(self.shifts)) - 1]

    def to_dict(self) -> dict[str, Any]:
        """Return built-in values under the stored keys."""
        return to_builtins(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Survey":
        """Invert `to_dict`. Keys that `values` lacks get their defaults."""
        return convert(values, cls)


def is_scale_shifted(scale: float) -> bool:
    """Return whether an estimated `scale` differs from 1 by more than its error."""
    return not 1 / _SCALE_TOLERANCE < scale < _SCALE_TOLERANCE
