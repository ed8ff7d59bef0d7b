"""Runs the dashboard's demonstration for a while, and saves its overview as `dashboard.png`."""

import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

WITHOUT_FOLDERS = r"""() => {
    const verdict = document.querySelector(".verdict");
    verdict.innerHTML = verdict.innerHTML.replace(/\S*\/app\.db/g, "app.db");
}"""

if __name__ == "__main__":
    command = [sys.executable, "-m", "tickwright.cli", "dashboard", "--demo", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as demo, sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(
                viewport={"width": 1200, "height": 740}, device_scale_factor=1.5
            )
            page.goto(demo.stdout.readline().decode().strip())
            page.wait_for_timeout(70_000)
            page.evaluate(WITHOUT_FOLDERS)
            page.screenshot(path=Path(__file__).with_name("dashboard.png"))
        finally:
            demo.terminate()
