import json
import os
import stat
import tracemalloc

import pytest
import zstandard
from helpers import command, run_python
from transcript_records import PLACES, RECORDS, claude, codex, lines

from tickwright.actors import CaptureSweeper
from tickwright.messages import CaptureOff, SourceError, Tick
from tickwright.stores import Transcripts, read_transcript, search_archive


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("CODEX_HOME", "GROK_HOME", "CLAUDE_CONFIG_DIR", "TICKWRIGHT_STORE"):
        monkeypatch.delenv(variable, raising=False)

    def install(tool, data=None, place=None):
        (path := tmp_path / (place or PLACES[tool])).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lines(RECORDS[tool]) if data is None else data)
        return path

    return install


@pytest.mark.parametrize("tool", RECORDS)
@pytest.mark.parametrize(
    ("saved", "damaged"),
    [
        (lambda data: data, 0),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), 0),
        (lambda data: b"\xef\xbb\xbf\n" + data.replace(b"\n", b"\n \n").rstrip(), 0),
        (lambda data: b"\xff\n[1]\n" + b"[" * 100_000 + b"\n" + data + b'{"type": "us', 4),
    ],
)
def test_reading(install, tool, saved, damaged):
    transcript = read_transcript(install(tool, saved(lines(RECORDS[tool]))), tool)
    assert [(turn.role, turn.text, turn.tools) for turn in transcript.turns] == [
        ("user", "Where is the café?", ()),
        ("assistant", "North.\n\nOr south.", ('map {"q": "café"}',)),
        ("user", "Thanks", ()),
    ]
    assert (transcript.id[1:], transcript.directory, transcript.damaged_lines) == (
        "1",
        "/work",
        damaged,
    )


@pytest.mark.parametrize("tool", RECORDS)
@pytest.mark.parametrize("data", [b"a,b\n1,2\n", b'{"type": "order"}\n', "{}\n".encode("utf-16")])
def test_a_file_that_is_no_transcript(install, tool, data):
    with pytest.raises(SourceError, match=f"no {tool} transcript"):
        read_transcript(install(tool, data), tool)


def test_archives(install, system, events, tmp_path):
    archive, handed = tmp_path / "archive", []
    source = Transcripts(archive, on_capture=handed.append)
    ref = system.spawn(CaptureSweeper(source, idle_after=0, batch=9))
    assert (
        ref.ask(Tick()).captured == ref.ask(Tick()).captured == 0 and len(events(CaptureOff)) == 1
    )

    first = install("codex")
    ref.ask(Tick())
    install("grok"), install("claude-code")
    install("claude-code", place=".claude/projects/-work/c1/subagents/agent.jsonl")
    install(
        "claude-code",
        lines([claude("user", "A caveat", isMeta=True)]),
        ".claude/projects/x/empty.jsonl",
    )
    install("codex", b"the plain file wins", PLACES["codex"] + ".zst")
    assert ref.ask(Tick()).captured == 3
    assert (archive / "000001.md").read_text() == (
        '---\nformat: 1\nnumber: 1\nsource: "codex"\nid: "x1"\ndirectory: "/work"\n'
        'started: "2026-01-02T03:04:05Z"\nended: "2026-01-02T03:04:05Z"\n'
        "turns: 3\ndamaged_lines: 0\n"
        "---\n\n## User\n\nWhere is the café?\n\n## Assistant\n\nNorth.\n\nOr south.\n\n"
        '    tool: map {"q": "café"}\n\n## User\n\nThanks\n'
    )
    assert {stat.S_IMODE(path.stat().st_mode) for path in archive.iterdir()} == {0o600}

    first.unlink()
    (archive / "index.db").unlink()
    resumed = lines([*RECORDS["codex"], codex("event_msg", type="user_message", message="Zebras?")])
    install("codex", zstandard.compress(resumed), PLACES["codex"] + ".zst")
    assert ref.ask(Tick()).captured == 1
    assert [(c.number, c.turn_count) for c in handed] == [(1, 3), (2, 3), (3, 3), (1, 4)]
    (hit,) = search_archive(archive, "zebras")
    assert (hit.number, hit.snippet, hit.matches) == (1, "Zebras?", ((0, 6),))
    assert len(search_archive(archive, "CAFE where")) == 3


def test_a_large_transcript_needs_little_memory(install, system, tmp_path):
    turn = lines(
        [
            claude("user", "word " * 4000),
            claude("user", [{"type": "tool_result", "content": "x" * 20_000}]),
        ]
    )
    install("claude-code", turn * 500)
    ref = system.spawn(CaptureSweeper(Transcripts(tmp_path / "archive"), idle_after=0))
    tracemalloc.start()
    captured, (_, peak) = ref.ask(Tick()).captured, tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert captured == 1 and peak < len(turn) * 500 / 10


@pytest.mark.thorough
def test_a_kill_at_each_step_is_mended_by_the_next_sweep(install, tmp_path):
    code = """
        import itertools, os, signal, sys, threading
        from tickwright.actors import ActorSystem, CaptureSweeper
        from tickwright.messages import Pause, Tick
        from tickwright.stores import Transcripts

        steps = itertools.count()

        def kill_at_a_step(frame, event, function):
            if event == "c_return" and frame.f_code.co_name in ("_write", "index_sections"):
                is_step = function.__name__ in ("execute", "executemany", "write", "fsync")
                if is_step and next(steps) == int(sys.argv[2]):
                    os.kill(os.getpid(), signal.SIGKILL)

        threading.setprofile(kill_at_a_step)
        with ActorSystem(f"sqlite:///{sys.argv[1]}.db") as system:
            sweeper = CaptureSweeper(Transcripts(sys.argv[1], settle=0), quiet=lambda: True)
            system.spawn(sweeper, tick=3600).ask(Tick())
    """
    install("codex")
    assert run_python(code, tmp_path / "whole", -1).returncode == 0
    whole = (tmp_path / "whole/000001.md").read_text()
    for step in range(100):
        archive = tmp_path / str(step)
        if run_python(code, archive, step).returncode == 0:
            break
        assert [path.read_text() for path in archive.glob("*.md")] in ([], [whole])
        run_python(code, archive, -1)
        assert sorted(os.listdir(archive)) == ["000001.md", "index.db"]
        assert [hit.path.read_text() for hit in search_archive(archive, "north")] == [whole]
    assert 10 < step < 99


def test_the_commands(install, tmp_path):
    archive = ("--archive", tmp_path / "archive")
    assert "no archive" in command("search", *archive, "x").stderr
    install("grok")
    install(
        "codex",
        lines([codex("event_msg", type="user_message", message="[red]c++ --force\x1b[2J NOT")]),
    )
    assert command("capture", *archive).stdout.startswith("0 captured")
    assert command("capture", *archive, "--settle", "0s").stdout.startswith("2 captured")
    found = command("search", *archive, '"c++', "--force", "NOT", "(*").stdout
    assert "[red]c++ --force" in found and "\x1b" not in found
    install("claude-code", b"not a transcript")
    result = command("capture", *archive, "--settle", "0", "--json")
    assert (result.returncode, json.loads(result.stdout)["quarantined"]) == (1, 1)


def test_an_older_copy_does_not_replace_the_archive(install, system, tmp_path):
    ref = system.spawn(CaptureSweeper(Transcripts(tmp_path / "a"), idle_after=0))
    install("claude-code")
    ref.ask(Tick())
    whole = (tmp_path / "a/000001.md").read_text()
    install("claude-code", lines(RECORDS["claude-code"][:3]), ".claude/projects/x/c1 copy.jsonl")
    assert ref.ask(Tick()).captured == 1
    assert (tmp_path / "a/000001.md").read_text() == whole


def test_a_lost_index_comes_back_though_nothing_changed(install, system, tmp_path):
    ref = system.spawn(CaptureSweeper(Transcripts(tmp_path / "a"), idle_after=0))
    install("codex")
    ref.ask(Tick())
    (tmp_path / "a/index.db").unlink()
    assert ref.ask(Tick()).captured == 0
    assert [hit.number for hit in search_archive(tmp_path / "a", "north")] == [1]
