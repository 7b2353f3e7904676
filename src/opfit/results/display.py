"""How results show at a prompt and in a notebook."""

from __future__ import annotations

import reprlib
from importlib import import_module

from msgspec import Struct

_MOST_ITEMS = 4
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 100


class Summarized(Struct, frozen=True):
    """Its `repr` counts the items of a long list, of which there may be one for each node."""

    def __repr__(self) -> str:
        fields = (f"{name}={_short(getattr(self, name))}" for name in self.__struct_fields__)
        return f"{type(self).__name__}({', '.join(fields)})"


class Rendered(Struct, frozen=True):
    """What the API returns: a line at a prompt, and the command's summary in a notebook."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._rendered('one_line')}>"

    def _repr_html_(self) -> str:
        return self._rendered("as_html")

    def _rendered(self, how: str) -> str:
        # Python and Jupyter ask the result itself, so this alone reaches up to the renderers.
        return str(getattr(import_module("opfit.report.notebook"), how)(self))


def _short(value: object) -> str:
    if isinstance(value, tuple | dict) and len(value) > _MOST_ITEMS:
        return f"<{len(value):,} items>"
    return _SHORT.repr(value)
