"""A weak reference that survives `copy.deepcopy` and pickling."""

import weakref
from typing import Any


class WeakReference[Referent]:
    """A back-reference from a component to its owner, which creates no reference cycle.

    In a deep copy or a pickle of the owner, it refers to the new owner. A `weakref.ref` would
    keep referring to the original.
    """

    def __init__(self, referent: Referent) -> None:
        self._reference = weakref.ref(referent)

    def get_referent(self) -> Referent:
        """Return the referent, or raise `ReferenceError` if it has been freed."""
        referent = self._reference()
        if referent is None:
            raise ReferenceError("The model was freed. Keep a reference to it while using a part.")
        return referent

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.get_referent(),)
