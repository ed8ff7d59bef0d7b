"""What each agent CLI's records mean."""

from collections.abc import Callable

from .claude_code import ClaudeCode
from .codex import Codex
from .grok import Grok
from .pieces import Format

FORMATS: dict[str, Callable[[], Format]] = {"codex": Codex, "grok": Grok, "claude-code": ClaudeCode}
