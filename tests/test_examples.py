from pathlib import Path

from helpers import run_python

EXAMPLES = Path(__file__).parent.parent / "examples"


def test_chat_memory():
    result = run_python((EXAMPLES / "chat_memory.py").read_text())
    assert result.stdout.splitlines() == [
        "  20 s  acme/billing: extract, 5 new turns",
        "  60 s  acme/billing: extract, 2 new turns",
        "  65 s  acme/support: extract, 2 new turns",
        "  80 s  acme/billing: summarize, 7 turns",
        " 125 s  acme/support: summarize, 2 turns",
        " 680 s  acme/profile: profile, 2 conversations",
    ]
