"""Short conversations, as each coding tool writes them."""

import json


def codex(kind, **payload):
    return {"timestamp": "2026-01-02T03:04:05Z", "type": kind, "payload": payload}


def claude(role, content, id=None, **more):
    message = {"role": role, "content": content, "id": id}
    return {"type": role, "sessionId": "c1", "cwd": "/work", "message": message, **more}


def text(words, kind="text"):
    return [{"type": kind, "text": words}]


RECORDS = {
    "codex": [
        codex("session_meta", id="x1", cwd="/work"),
        codex("session_meta", id="parent", cwd="/elsewhere"),
        codex(
            "response_item", type="message", role="user", content=text("# AGENTS.md", "input_text")
        ),
        codex("event_msg", type="user_message", message="Where is the café?"),
        codex("response_item", type="function_call", name="map", arguments='{"q": "café"}'),
        codex("event_msg", type="agent_message", message="North.\n\nOr south."),
        codex(
            "response_item",
            type="message",
            role="assistant",
            content=text("North.\n\nOr south.", "output_text"),
        ),
        codex("something_new"),
        codex(
            "event_msg",
            type="item_completed",
            item={"type": "UserMessage", "content": text("Thanks")},
        ),
    ],
    "grok": [
        {"type": "system", "content": "You are helpful."},
        {"type": "user", "content": text("<user_info>macOS</user_info>")},
        {
            "type": "user",
            "prompt_index": 0,
            "content": text("<user_query>\nWhere is the café?\n</user_query>"),
        },
        {
            "type": "assistant",
            "content": "",
            "tool_calls": [{"name": "map", "arguments": '{"q": "café"}'}],
        },
        {
            "type": "user",
            "prompt_index": 0,
            "synthetic_reason": "reminder",
            "content": text("Go on"),
        },
        {"type": "assistant", "content": "North.\n\nOr south."},
        {"type": "user", "synthetic_reason": "interjection", "content": text("Thanks")},
    ],
    "claude-code": [
        claude("user", "<command-name>/clear</command-name>"),
        claude("user", "A caveat", isMeta=True),
        claude(
            "user", text("<system-reminder>Be brief</system-reminder>") + text("Where is the café?")
        ),
        claude("assistant", [{"type": "tool_use", "name": "map", "input": {"q": "café"}}], "m0"),
        claude("user", [{"type": "tool_result", "content": "a map"}]),
        claude("assistant", text("From a helper"), "m9", isSidechain=True),
        claude("assistant", [{"type": "thinking", "thinking": "Hmm"}, *text("North.")], "m1"),
        claude("assistant", text("Or south."), "m1"),
        claude("user", "<bash-stdout>a.txt</bash-stdout>"),
        claude("user", "[Request interrupted by user]"),
        {
            "type": "attachment",
            "attachment": {
                "type": "queued_command",
                "prompt": "Thanks\n<system-reminder>x</system-reminder>",
            },
        },
    ],
}
PLACES = {
    "codex": ".codex/sessions/2026/01/02/rollout-1.jsonl",
    "grok": ".grok/sessions/%2Fwork/g1/chat_history.jsonl",
    "claude-code": ".claude/projects/-work/c1.jsonl",
}


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()
