"""A widget that is a picture with a few controls. Python draws it; the browser only shows it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import traitlets

from ..base.errors import LabError, suggest
from ..display.cards import card_html
from ..display.style import image_html
from . import assets
from .base import LabWidget, Payload
from .picture import Picture


@dataclass
class Scene:
    """All that a view shows at one choice of its settings, but for the picture."""

    title: str
    facts: dict[str, str]
    hint: str
    """Shown where a cell's tip will be."""
    note: str = ""
    controls: list[Payload] = field(default_factory=list)


def choice(
    setting: str, label: str, options: Mapping[Any, str] | Iterable[Any], value: object
) -> Payload:
    """A control with a button for each option and for `value`. A mapping gives their captions."""
    captions = options if isinstance(options, Mapping) else {o: str(o) for o in options}
    return {"setting": setting, "label": label, "options": list(captions.items()), "value": value}


class Setting:
    """An attribute of a view. To assign to it redraws the view, or raises and changes nothing."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, view: PictureView | None, owner: type) -> Any:
        return self if view is None else view._settings[self._name]

    def __set__(self, view: PictureView, value: object) -> None:
        view.update(**{self._name: value})


class PictureView(LabWidget):
    _esm = assets.script(Path(__file__).with_suffix(".js"))
    _css = assets.styles(Path(__file__).with_suffix(".css"))
    frame = traitlets.Dict().tag(sync=True)
    problem = traitlets.Unicode().tag(sync=True)

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        try:
            self.update()
        except BaseException:
            self.close()
            raise
        super().__init__()  # last, since a page may draw the traits that it is first sent
        self.on_msg(self._receive)

    def _prepare(self) -> Scene:
        """Check the settings, and work out what they show."""
        raise NotImplementedError

    def _draw(self, picture: Picture) -> None:
        raise NotImplementedError

    def _requested(self, setting: str, value: object) -> dict[str, Any]:
        """The settings that a control asks for."""
        return {setting: value}

    def update(self, **changes: Any) -> None:
        """Change several settings at once."""
        before = self._settings
        if unexpected := changes.keys() - before.keys():
            name = next(iter(unexpected))
            raise LabError(f"{type(self).__name__} has no setting {name!r}.{suggest(name, before)}")
        self._settings = before | changes
        try:
            self._scene = self._prepare()
        except BaseException:
            self._settings = before
            raise
        with self.hold_sync():
            self.frame, self.problem = vars(self._scene) | {"svg": self._svg(live=True)}, ""
        self._refresh_still()

    def _receive(self, widget: Any, request: dict[str, Any], buffers: object) -> None:
        try:
            self.update(**self._requested(request["setting"], request["value"]))
        except Exception as error:  # a log is no place for it
            self.problem = str(error) if isinstance(error, LabError) else repr(error)

    def _svg(self, live: bool) -> str:
        picture = Picture(live)
        self._draw(picture)
        return picture.svg()

    def to_svg(self) -> str:
        """The picture as it stands, for a light or a dark page."""
        return self._svg(live=False)

    def _detail(self) -> str:
        facts = (f"{name}: {fact}" for name, fact in self._scene.facts.items())
        return " · ".join(filter(None, (*facts, self._scene.note)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._scene.title}. {self._detail()}>"

    def _still_html(self) -> str:
        picture = image_html(self.to_svg().encode(), "svg+xml", self._scene.title)
        return card_html(self._scene.title, self._detail(), picture)
