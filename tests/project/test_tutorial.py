"""The tutorial's own files and commands, in its order."""

import contextlib
import os
import re
import shlex
import signal
import subprocess

import pytest
from helpers import ROOT, Process, command, get, until
from servers import free_port
from web import request

TEXT = (ROOT / "docs/tutorial.md").read_text()


@pytest.mark.thorough  # it waits for the tutorial's real timer
def test_from_an_empty_folder_to_a_deployed_service(tmp_path, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)  # which a shell doesn't export, and readline does
    for name, code in re.findall(r"```python\n# (\S+)\n(.*?)```", TEXT, re.DOTALL):
        (tmp_path / name).write_text(code)
    port, dashboard_port = free_port(), free_port()
    text = TEXT.replace("8000", str(port)).replace("8001", str(dashboard_port))
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
    serve, sign_up, timers, confirm, bad_sign_up, dead, dashboard, test = map(
        shlex.split, lines[3:]
    )
    deployed = ["uvicorn", *re.search(r"ExecStart=\S+ (.*)", text)[1].split()]

    @contextlib.contextmanager
    def serving(words):
        options = {"cwd": tmp_path, "stderr": subprocess.DEVNULL, "start_new_session": True}
        with Process("-m", *words, **options) as server:
            try:
                until(lambda: get(f"http://127.0.0.1:{port}/"))
                yield (line.strip() for line in server.stdout if line.startswith("To "))
            finally:
                os.killpg(server.pid, signal.SIGINT)
                assert server.wait(30) == 0

    def printed(words):
        return command(*words[1:], cwd=tmp_path, env=os.environ).stdout

    with serving(serve) as emails:
        assert get(f"http://{sign_up[-1]}", "POST") == '"ok"'
        assert next(emails) == "To ada@example.com: Welcome"
    assert re.search(r"ada@example.com +jobs.send_email", printed(timers))

    with serving(deployed) as emails:
        get(f"http://{bad_sign_up[-1]}", "POST")
        until(lambda: "that is no address" in printed(dead))
        with Process("-m", "tickwright.cli", *dashboard[1:], cwd=tmp_path) as process:
            address = process.stdout.readline().strip()
            cookie = {"Cookie": request(address).headers["Set-Cookie"].partition(";")[0]}
            until(
                lambda: (
                    "in queue 'emails'" in request(address.partition("?")[0], headers=cookie).text
                )
            )
        with Process("-m", *test, cwd=tmp_path) as process:
            assert "1 passed" in process.communicate(timeout=60)[0]
        assert next(emails) == "To ada@example.com: How is it going?"
        assert get(f"http://{confirm[-1]}", "POST") == "true"
        assert next(emails) == "To ada@example.com: Thank you for confirming"
