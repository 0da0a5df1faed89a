"""The few widgets that ipywidgets lacks, and the small pieces that every panel is built from."""

from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as w
import traitlets as t

from workbench.ui.links import publish

FRONT = Path(__file__).with_name("front")


def script(*names: str) -> str:
    """Join these files of `front/` into one module, since a widget's script cannot import its neighbours."""
    return "\n".join((FRONT / f"{part}.js").read_text(encoding="utf-8") for part in ("common", *names))


class Netron(anywidget.AnyWidget):
    _esm = script("netron_frame", "netron")
    link = t.Unicode().tag(sync=True)
    path = t.Unicode().tag(sync=True)


class Keys(anywidget.AnyWidget):
    """Keeps the arrow keys for the control that has the focus."""

    _esm = script("keys")


class Download(anywidget.AnyWidget):
    """Sends a message when pressed, and saves the file whose link comes back."""

    _esm = script("download")
    label = t.Unicode("Download").tag(sync=True)
    hint = t.Unicode().tag(sync=True)
    disabled = t.Bool().tag(sync=True)

    def deliver(self, path: Path) -> None:
        self.send({"link": publish(path), "path": str(path)})


class Copy(anywidget.AnyWidget):
    _esm = script("copy")
    texts: Any = t.Dict().tag(sync=True)
    current = t.Unicode().tag(sync=True)


class Upload(anywidget.AnyWidget):
    _esm = script("upload")
    hint = t.Unicode().tag(sync=True)
    limit = t.Int().tag(sync=True)


class Table(anywidget.AnyWidget):
    """Each row is an id and then its cells. One row is current, and any may be ticked."""

    _esm = script("table")
    columns: Any = t.List().tag(sync=True)
    rows: Any = t.List().tag(sync=True)
    current = t.Unicode().tag(sync=True)
    ticked: Any = t.List().tag(sync=True)
    tick_label = t.Unicode().tag(sync=True)


def styled(widget: Any, name: str) -> Any:
    return widget.add_class(f"wb-{name}")


def stylesheet() -> w.HTML:
    return w.HTML(f"<style>{(FRONT / 'style.css').read_text(encoding='utf-8')}</style>", layout={"display": "none"})


def heading(text: str) -> w.HTML:
    return styled(w.HTML(escape(text)), "heading")


def hint(text: str = "") -> w.HTML:
    return styled(w.HTML(escape(text)), "hint")


def button(label: str, tooltip: str, action: Any, **options: Any) -> w.Button:
    control = w.Button(description=label, tooltip=tooltip, **options)
    control.on_click(lambda _: action())
    return control


def on_change(action: Callable[[], Any], *controls: Any) -> None:
    """Call `action` whenever the value of any of these controls changes."""
    for control in controls:
        control.observe(lambda _: action(), "value")


def show(widget: Any, visible: object) -> None:
    widget.layout.display = None if visible else "none"
