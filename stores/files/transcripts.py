"""Where the agent CLIs keep their transcripts."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from ...messages import Conversation, checks
from .archive import archive
from .index import mend_index
from .source import Item, Pending
from .walking import Settling, Walk, is_unchanged


class _Tool(NamedTuple):
    variable: str
    home: str
    folders: tuple[str, ...]
    files: str


_TOOLS = {
    "codex": _Tool(
        "CODEX_HOME",
        "~/.codex",
        ("sessions", "archived_sessions"),
        r"(.*/)?rollout-[^/]*\.jsonl(\.zst)?",
    ),
    "grok": _Tool("GROK_HOME", "~/.grok", ("sessions",), r"(.*/)?chat_history\.jsonl"),
    "claude-code": _Tool(
        "CLAUDE_CONFIG_DIR", "~/.claude", ("projects",), r"(?!(.*/)?subagents/).*\.jsonl"
    ),
}


class Transcripts:
    """A source for the `CaptureSweeper`: the conversations of Codex, Grok and Claude Code.

    Args:
        archive: The folder for their Markdown files and its search index.
        roots: Maps "codex", "grok" or "claude-code" to a folder, in place of the tools' own.
        settle: A transcript must have been unchanged for so long.
        on_capture: Plain or `async`, and given each `Conversation`, at least once.
    """

    local = True

    def __init__(
        self,
        archive: str | os.PathLike[str],
        *,
        roots: Mapping[str, str | os.PathLike[str]] | None = None,
        settle: checks.Duration = 300.0,
        on_capture: Callable[[Conversation], Any] | None = None,
    ) -> None:
        self._archive = Path(archive).expanduser().absolute()
        self._roots = {
            checks.choice("a key of roots", tool, _TOOLS): os.path.abspath(os.path.expanduser(root))
            for tool, root in (roots or {}).items()
        }
        self._settling = Settling(checks.seconds("settle", settle, zero=True))
        if on_capture is not None:
            checks.function("on_capture", on_capture)
        self._on_capture = on_capture
        self._tools: dict[str, str] = {}  # by path, as last listed
        self.identity = f"transcripts for {self._archive}"

    def pending(self, swept: Mapping[str, str], now: float) -> Pending:
        """The transcripts that have settled by `now`, and differ from what `swept` has of them."""
        mend_index(self._archive)
        walk, tools, looked = Walk(), dict[str, str](), False
        for name, tool in _TOOLS.items():
            for folder in self._folders(name, tool):
                if self._roots or os.path.lexists(folder):
                    looked = True
                    walk.add(folder, re.compile(tool.files, re.DOTALL).fullmatch)
                else:  # not installed, or not mounted
                    walk.unread.append(os.path.join(folder, ""))
            tools = dict.fromkeys(walk.files, name) | tools
        for path in [p for p in walk.files if p.endswith(".zst") and p[:-4] in walk.files]:
            del walk.files[path]
        self._tools = tools
        absent = None if looked else "no Codex, Grok or Claude Code folder is on this machine yet"
        return attrs.evolve(self._settling.pending(walk, swept, now), absent=absent)

    def capture(self, item: Item) -> Any:
        """Archive that `item`. Returns False if the file has changed since the listing."""
        if not is_unchanged(item):
            return False
        conversation = archive(self._archive, Path(item.id), self._tools[item.id])
        result = conversation and self._on_capture and self._on_capture(conversation)
        return None if result is False else result

    def mark(self, item: Item) -> None:
        """Does nothing with the `item`: source files are only read."""

    def _folders(self, name: str, tool: _Tool) -> list[str]:
        if not self._roots:
            home = os.path.abspath(os.path.expanduser(os.environ.get(tool.variable) or tool.home))
            return [os.path.join(home, folder) for folder in tool.folders]
        if name not in self._roots:
            return []
        inside = (os.path.join(self._roots[name], folder) for folder in tool.folders)
        return [*filter(os.path.isdir, inside)] or [self._roots[name]]
