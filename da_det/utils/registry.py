"""Registries of the components that a config names: methods, validators, detectors and formats."""

from collections.abc import Callable

from da_det.errors import SetupError


class Registry[Component](dict[str, Component]):
    """A dict from names to components. An unknown name raises an error that lists the choices.

    Args:
        component_type: what error messages call a component, such as "method".
    """

    def __init__(self, component_type: str) -> None:
        self.component_type = component_type

    def register(self, name: str) -> Callable[[Component], Component]:
        """Return a decorator that adds a class or function under `name`."""

        def add_component(component: Component) -> Component:
            if name in self:
                raise SetupError(
                    f"There is already a {self.component_type} {name!r}. Choose another name."
                )
            self[name] = component
            return component

        return add_component

    def __missing__(self, name: str) -> Component:
        raise SetupError(
            f"Unknown {self.component_type} {name!r}. Choose from {', '.join(sorted(self))}, "
            "or import the module that registers it."
        )
