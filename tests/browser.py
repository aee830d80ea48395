import contextlib
import re
import shutil

from playwright.sync_api import expect, sync_playwright


@contextlib.contextmanager
def page_at(url, **options):
    """Headless Chromium, which may load nothing from anywhere else."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1000, "height": 900}, **options)
        page.set_default_timeout(120_000)
        expect.set_options(timeout=120_000)
        # The driver matches a pattern by itself. A function would hold up every request until the test's next call.
        page.route(re.compile(f"^(?!{re.escape(url)})"), lambda route: route.abort())
        page.goto(url)
        yield page
        browser.close()
