"""Reading a report as its reader sees it."""

import base64
import re

# The cells whose text reaches past the side of the screen, or of a table that scrolls.
OUT_OF_VIEW = """() => [...document.querySelectorAll('td')].filter(cell => {
  const range = new Range();
  range.selectNodeContents(cell);
  const edge = Math.min(innerWidth, cell.closest('.table').getBoundingClientRect().right);
  return range.getBoundingClientRect().right > edge;
}).map(cell => cell.innerText)"""


def assert_all_in_view(page, screenshots):
    for width in (390, 800, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        page.screenshot(path=f"{screenshots}-{width}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(OUT_OF_VIEW) == []
        assert all(cell.is_visible() for cell in page.locator("td.long").all())


def table_under(page, heading):
    """The rows of the first table after a heading, its header first."""
    rows = page.get_by_role("heading", name=heading, exact=True).locator("xpath=following::table[1]//tr")
    return [row.locator("th, td").all_text_contents() for row in rows.all()]


def svg_of(uri):
    return base64.b64decode(uri.partition(",")[2]).decode()


def curves_in(uri):
    """The heights of each curve's points, by its colour."""
    paths = re.findall(r'<path d="M([^"]*)h0" fill="none" stroke="(#\w+)"', svg_of(uri))
    return {colour: [float(point.split(",")[1]) for point in path.split()] for path, colour in paths}
