"""What a user does to the panels, without a browser."""

import threading
from contextlib import contextmanager

import workbench as wb
from workbench.ui import screen
from workbench.ui.app import App


def press(app, button):
    button.click()
    app.activity.thread.join()


def open_tab(app, page):
    app.tabs.selected_index = app.tabs.children.index(page)


def is_visible(widget):
    return widget.layout.display != "none"


@contextmanager
def during_a_job(app):
    """Keep the panels busy, and on leaving wait for all that was asked for meanwhile."""
    release = threading.Event()
    app.activity.start(lambda: release.wait() and "Done.")
    try:
        yield
    finally:
        release.set()
        app.activity.thread.join()


def run_the_cell_again(app, model, restart=False, **options):
    if restart:
        screen.SCREENS.clear()
    again = App(wb.Workbench(model, workspace=app.bench.store.folder, **{"work_ahead": False} | options))
    again.start()
    return again
