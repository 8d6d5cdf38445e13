"""What every widget shares: a still picture, for when there is no kernel behind it."""

from __future__ import annotations

import uuid
from typing import Any

import anywidget
import traitlets
from IPython.display import display, update_display

Payload = dict[str, object]
"""Data for a widget's script, which Python does not read again."""

# JupyterLab shows a line of text for a widget that its kernel does not know.
_HIDE_MISSING_WIDGET = (
    "<style>.jp-OutputArea-child:has(+ .jp-OutputArea-child .etvk-still)"
    " > .lm-Panel.jp-OutputArea-output:not(:has(*)) { display: none }</style>"
)
_CAPTION = '<div style="opacity:.7;font-size:11px">A still picture. Run the cell to use it.</div>'


class LabWidget(anywidget.AnyWidget):
    """It displays as two outputs, itself and its still picture, and each hides the other.

    One output would not do: a notebook prefers a widget to HTML, even a widget that is gone.
    """

    _still_id = traitlets.Unicode().tag(sync=True)
    _still_data = traitlets.Dict().tag(sync=True)
    """A page that was reloaded ignores `update_display`, so its script puts this in place."""
    _is_displayed = False

    def __init__(self) -> None:
        super().__init__(_still_id=f"etvk-still-{uuid.uuid4().hex}")

    def _still_html(self) -> str:
        raise NotImplementedError

    def _settle(self) -> None:
        """Wait a little for work that the first still picture should show."""

    def _still(self) -> dict[str, str]:
        parts = _HIDE_MISSING_WIDGET + self._still_html() + _CAPTION
        html = f'<div class="etvk-still {self._still_id}">{parts}</div>'
        return {"text/plain": repr(self), "text/html": html}

    def _refresh_still(self) -> None:
        """Keep the picture, which is what a notebook saves, in step with the widget."""
        if self._is_displayed:
            self._still_data = self._still()
            update_display(self._still_data, raw=True, display_id=self._still_id)

    def _ipython_display_(self) -> None:
        data, metadata = super()._repr_mimebundle_() or ({}, {})
        data.pop("text/plain", None)
        display(data, raw=True, metadata=metadata)
        self._settle()
        display(self._still(), raw=True, display_id=self._still_id)
        self._is_displayed = True

    def _repr_mimebundle_(self, **keywords: Any) -> Any:
        self._settle()
        data, metadata = super()._repr_mimebundle_(**keywords) or ({}, {})
        return data | self._still(), metadata
