"""Drives a Workbench in real JupyterLab. Import `open_workbench` beside `browser`'s fixtures."""

import pytest


class Page:
    """A new Workbench, which the kernel knows as `w`."""

    def __init__(self, session, arguments=""):
        from playwright.sync_api import expect

        self.expect, self.execute = expect, session.execute
        self.page = session.run(f"w = lab.Workbench({arguments})\nw")
        self.root = self.page.locator(".wb")
        self.label = lambda name: self.root.get_by_label(name, exact=True).filter(visible=True)

    def press(self, name, role="button"):
        self.root.get_by_role(role, name=name, exact=True).click()

    def toggle(self, group, choice):
        if not self.label(group).count():
            self.press("More")
        button = self.label(group).get_by_role("button", name=choice, exact=True)
        button.click()
        self.expect(button).to_have_attribute("aria-pressed", "true")

    def type(self, label, text):
        self.label(label).fill(text)

    def box(self, name):
        return self.root.locator(f'.box:not(.output)[data-name="{name}"]')

    def shows(self, selector, text):
        self.expect(self.root.locator(selector).first).to_contain_text(text)

    def measured(self):
        self.expect(self.root).to_have_attribute("data-state", "current")
        self.shows(".wb-tiles", "Matches")

    def counted(self):
        """The traffic comes after the verdict, and the graph is then drawn again."""
        self.shows(".wb-tile.traffic", "no cache model")

    def rectangle(self, part):
        """Playwright finds an element and then measures it, so a redraw between gives None."""
        for _ in range(100):
            if found := part.bounding_box():
                return found
        pytest.fail(f"{part} is not shown.")

    def select(self, name):
        """Click a box, and wait until it is the one that Inspect shows."""
        self.box(name).click()
        self.expect(self.label("Name")).to_have_value(name)

    def add(self, search, op, **shapes):
        """Add a node as its form proposes it, but for the shapes that are typed."""
        count = self.root.locator(".box.node").count()
        self.press("Add", "tab")
        self.label("Search ops").fill(search)
        self.press(op)
        for parameter, shape in shapes.items():
            self.type(f"{parameter} shape", shape)
        self.press("Add to graph")
        self.expect(self.root.locator(".box.node")).not_to_have_count(count)

    def arrow(self, value, target):
        return self.root.locator(f'.arrow[data-value="{value}"][data-target="{target}"]')

    def row(self, label):
        """The cells of a row of the comparison."""
        header = self.page.get_by_role("rowheader", name=label, exact=True)
        return self.root.locator(".wb-comparison tr").filter(has=header).locator("td")

    def connect(self, source, target, choice):
        self.box(source).locator(".port").first.drag_to(self.box(target))
        self.root.get_by_role("menuitem").filter(has_text=choice).first.click()


@pytest.fixture
def open_workbench(jupyterlab):
    yield lambda arguments="": Page(jupyterlab, arguments)
    jupyterlab.execute("w.close()")
