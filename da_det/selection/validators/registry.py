"""The registry of validators."""

from collections.abc import Callable

from da_det.selection.outputs import TargetOutputs
from da_det.structures import DetectorOutputSpec
from da_det.utils.registry import Registry

Validator = Callable[[TargetOutputs], float]
"""A model's score on one target. Higher is better, and 0 or NaN is never selected."""

VALIDATORS: Registry[Validator] = Registry("validator")


def requires_outputs(*output_types: str) -> Callable[[Validator], Validator]:
    """Declare that a validator reads the `output_types` "features" or "rois" of a detector."""

    def decorate(validator: Validator) -> Validator:
        vars(validator)["required_outputs"] = output_types
        return validator

    return decorate


def list_usable_validators(output_spec: DetectorOutputSpec) -> list[str]:
    """Return the names of the validators that a detector with `output_spec` supports."""
    return sorted(
        name for name in VALIDATORS if output_spec.has_capabilities(_get_required_outputs(name))
    )


def check_validator(name: str, output_spec: DetectorOutputSpec) -> None:
    """Raise `SetupError` if the validator `name` reads an output that `output_spec` lacks."""
    usable_names = ", ".join(list_usable_validators(output_spec))
    suggestion = f"Set DA.SELECTION.VALIDATOR to one of {usable_names}."
    output_spec.require(_get_required_outputs(name), f"The validator {name}", suggestion)


def _get_required_outputs(name: str) -> tuple[str, ...]:
    return getattr(VALIDATORS[name], "required_outputs", ())
