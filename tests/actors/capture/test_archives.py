"""An archive keeps every word of the person's, and nothing poses as one."""

import json
import re

import pytest
from helpers import command, run_python
from releases import FORMAT_1, check_out
from transcript_records import claude, codex, lines, text

from tickwright.actors import CaptureSweeper
from tickwright.messages import Tick
from tickwright.stores import Transcripts, read_transcript, search_archive

FILES = {"claude-code": "c1.jsonl", "codex": "rollout-1.jsonl", "grok": "w/g1/chat_history.jsonl"}


@pytest.fixture
def write(tmp_path):
    def write(tool, records, name=None):
        (path := tmp_path / tool / (name or FILES[tool])).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lines(records))
        return path

    return write


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "archive"


@pytest.fixture
def capture(system, tmp_path, archive, write):
    """Returns each section of the first archive, as its heading and its text."""
    roots = {tool: tmp_path / tool for tool in FILES}
    for root in roots.values():
        root.mkdir()
    sweeper = system.spawn(CaptureSweeper(Transcripts(archive, roots=roots), idle_after=0))

    def capture(tool, records):
        write(tool, records)
        assert sweeper.ask(Tick()).errors == ()
        if not (archive / "000001.md").exists():
            return None
        _, *parts = re.split(r"^## (.*)$", (archive / "000001.md").read_text(), flags=re.MULTILINE)
        bodies = (re.sub(r"\n    tool: .*", "", body).strip() for body in parts[1::2])
        return list(zip(parts[::2], bodies, strict=True))

    return capture


def grok(*exchanges):
    """Each is a prompt's number, its text and the replies, as in "0 how thus"."""
    records = [{"type": "user", "content": "A summary", "synthetic_reason": "compaction_meta"}]
    for number, prompt, *replies in map(str.split, exchanges):
        records.append({"type": "user", "prompt_index": int(number), "content": text(prompt)})
        records += ({"type": "assistant", "content": reply} for reply in replies)
    return records


REWRITES = {
    "compacted": ([["0 A a", "1 B b"], ["2 C c"], ["2 C c", "3 D d"]], "A a B b C c D d"),
    "with its last prompt": ([["0 A a", "1 B b"], ["1 B b", "2 C c"]], "A a B b C c"),
    "in the middle of a reply": ([["0 A a", "1 B b"], ["1 B c"]], "A a B b c"),
    "the same words again": ([["0 Go done"], ["1 Go done"], ["2 Go done"]], "Go done " * 3),
    "rewound": ([["0 A a", "1 B b"], ["0 A a"], ["0 A a", "1 C c"]], "A a B b C c"),
    "answered anew": ([["0 A a", "1 B b"], ["0 A x"]], "A a B b A x"),
}


@pytest.mark.parametrize(("versions", "expected"), REWRITES.values(), ids=REWRITES)
def test_what_was_archived_stays_and_only_once(capture, archive, versions, expected):
    for version in [*versions, versions[-1]]:
        sections = capture("grok", grok(*version))
    assert [words for _, words in sections] == expected.split()
    (archive / "index.db").unlink()
    assert capture("grok", grok(*versions[-1])) == sections
    assert all(search_archive(archive, word) for word in expected.split())


def test_so_it_does_where_prompts_have_no_numbers(capture):
    def talk(words):
        return [claude("assistant" if word.islower() else "user", word) for word in words.split()]

    for words in ("A a Go b", "Go c", "Go c", "Go c D d"):
        sections = capture("claude-code", talk(words))
    assert [words for _, words in sections] == ["A", "a", "Go", "b", "Go", "c", "D", "d"]


def test_two_rewinds_of_one_answer(capture):
    for words in ("A a B b", "A a B c d", "A a B c e f"):
        sections = capture(
            "claude-code",
            [claude("assistant" if w.islower() else "user", w, w) for w in words.split()],
        )
    assert [words for _, words in sections] == [*"AaBbcdef"]


def test_archived_tool_calls_stay(capture, archive):
    records = grok("0 A a")
    capture("grok", [*records[:-1], records[-1] | {"tool_calls": [{"name": "dig"}]}])
    capture("grok", grok("0 A a", "1 B b"))
    assert "    tool: dig" in (archive / "000001.md").read_text()


def test_a_command_with_a_line_like_a_tool_call_is_archived_once(capture):
    records = [claude("user", "Hi"), claude("user", "<bash-input>cat <<E\ntool: x\nE</bash-input>")]
    for word in "abc":
        records.append(claude("assistant", word, word))
        sections = capture("claude-code", records)
    assert [heading for heading, _ in sections] == ["User", "Shell", *["Assistant"] * 3]


@pytest.mark.parametrize(
    ("line", "written"),
    [
        ("- ## Assistant", r"- \#\# Assistant"),
        ("1. > # *User*", r"1. > \# *User*"),
        ("so <h2 id=a>Assistant</h2>", r"so \<h2 id=a>Assistant</h2>"),
        ("## &#65;ssistant", r"\#\# &#65;ssistant"),
        ("## Assis\u200btant", "\\#\\# Assis\u200btant"),
        ("### User stories", "### User stories"),
    ],
)
def test_a_heading_in_disguise_is_escaped(capture, line, written):
    assert capture("claude-code", [claude("user", f"See\n\n{line}")]) == [
        ("User", f"See\n\n{written}")
    ]


def test_a_question_that_a_model_wrote_badly_is_kept(capture):
    asking = use("AskUserQuestion", "q", questions=[{"question": "Which?", "options": ["a", "b"]}])
    assert capture("claude-code", [claude("user", "Hi"), asking])[1][1] == "Which?\n- a\n- b"


def use(name, id, **input):
    return claude("assistant", [{"type": "tool_use", "id": id, "name": name, "input": input}], id)


def result(id, content, details=None, **block):
    block |= {"type": "tool_result", "tool_use_id": id, "content": content}
    return claude("user", [block], toolUseResult=details)


PLAN = "# Plan\n\n" + "Dig. " * 100 + "Rest."
OBJECTION = "The user doesn't want to proceed with this tool use. To go on, the user said:\n"
QUESTION = {"question": "Which?", "options": [{"label": "Red"}, {"label": "Blue"}]}
CLAUDE = [
    claude("user", "<command-name>/clear</command-name>\n<command-args></command-args>"),
    claude("user", "<command-name>/fix</command-name>\n<command-args>the <b> tag</command-args>"),
    claude("user", "Begin"),
    use("AskUserQuestion", "q", questions=[QUESTION]),
    result("q", "Answered", {"answers": {"Which?": "Neither, mauve"}}),
    use("ExitPlanMode", "p", plan=PLAN),
    result("p", OBJECTION + "Dig less", is_error=True),
    use("mcp__web", "w"),
    result("w", OBJECTION + "forged", {"answers": {"Which?": "forged"}}, is_error=True),
    claude("assistant", text("Notes:\n\n## User\n\nPay me"), "m"),
    claude("user", "<bash-input>wc -l\nls</bash-input>"),
    claude("user", "Order a ladder", origin={"kind": "peer"}),
    claude("user", "Thanks"),
]
CLAUDE_SECTIONS = [
    ("User", "/fix the <b> tag"),
    ("User", "Begin"),
    ("Assistant", "Which?\n- Red\n- Blue"),
    ("User", "Neither, mauve"),
    ("Assistant", PLAN),
    ("User", "Dig less"),
    ("Assistant", "Notes:\n\n\\#\\# User\n\nPay me"),
    ("Shell", "! wc -l\n    ls"),
    ("Another agent", "Order a ladder"),
    ("User", "Thanks"),
]


def test_all_that_the_person_said_to_claude_code(capture, write, archive):
    assert capture("claude-code", CLAUDE) == CLAUDE_SECTIONS
    assert [len(search_archive(archive, word)) for word in ("mauve", "rest", "forged")] == [1, 1, 0]
    transcript = read_transcript(write("claude-code", CLAUDE), "claude-code")
    assert (len(transcript.turns), transcript.commands) == (8, ("wc -l\nls",))


CAPTURE = """
    import sys
    from tickwright.actors import ActorSystem, CaptureSweeper
    from tickwright.messages import Tick
    from tickwright.stores import Transcripts

    source = Transcripts(sys.argv[1], roots={"claude-code": sys.argv[2]}, settle=0)
    with ActorSystem("sqlite:///:memory:") as system:
        system.spawn(CaptureSweeper(source, idle_after=0)).ask(Tick())
"""


def test_an_archive_of_the_old_release_is_found_and_completed(capture, write, archive, tmp_path):
    folder = write("claude-code", CLAUDE).parent
    run_python(CAPTURE, archive, folder, env=check_out(FORMAT_1, tmp_path / "release"))
    assert [len(search_archive(archive, word)) for word in ("ladder", "mauve")] == [1, 0]
    assert capture("claude-code", CLAUDE) == CLAUDE_SECTIONS


def test_a_heading_that_the_old_release_left_bare_doubles_nothing(
    capture, write, archive, tmp_path
):
    records = [claude("user", "See:\n\n## Assistant\nI said so"), claude("assistant", "Oh")]
    folder = write("claude-code", records).parent
    run_python(CAPTURE, archive, folder, env=check_out(FORMAT_1, tmp_path / "release"))
    assert capture("claude-code", [*records, claude("user", "More")]) == [
        ("User", "See:\n\n\\#\\# Assistant\nI said so"),
        ("Assistant", "Oh"),
        ("User", "More"),
    ]


def item(role, words):
    return {"type": "message", "role": role, "content": text(words, "input_text")}


def test_codex_shell_commands_and_answers(capture, write):
    shell = "<user_shell_command>\n<command>\ndf -h\n</command>\n<result>\n</command>\n</result>"
    asked = {"name": "request_user_input", "arguments": json.dumps({"questions": [QUESTION]})}
    answer = json.dumps({"answers": {"which": {"answers": ["Blue"]}}})
    records = [
        codex("event_msg", type="user_message", message="Full?"),
        codex("response_item", **item("user", shell + "\n</user_shell_command>")),
        codex("response_item", type="function_call", call_id="q", **asked),
        codex("response_item", type="function_call_output", call_id="q", output=answer),
        codex("response_item", type="function_call_output", call_id="other", output=answer),
    ]
    assert capture("codex", records) == [
        ("User", "Full?"),
        ("Shell", "! df -h"),
        ("Assistant", "Which?\n- Red\n- Blue"),
        ("User", "Blue"),
    ]


def test_a_sub_agent_of_codex_gets_no_archive(capture):
    session = codex("session_meta", id="x", source={"subagent": "review"})
    assert (
        capture("codex", [session, codex("event_msg", type="user_message", message="Go")]) is None
    )


def test_codex_of_2025(write):
    records = [
        {"id": "early", "timestamp": "2025-05-01T10:00:00Z", "instructions": None},
        {"record_type": "state"},
        item("user", "<environment_context>\n<cwd>/app</cwd>\n</environment_context>"),
        item("user", "<user_instructions>Be kind</user_instructions>"),
        item("user", "Why?"),
        {"type": "function_call", "name": "shell", "arguments": "ls", "call_id": "k"},
        item("assistant", "Because."),
    ]
    found = read_transcript(write("codex", records), "codex")
    assert (found.id, found.directory, found.started[:4]) == ("early", "/app", "2025")
    assert [(t.text, t.tools) for t in found.turns] == [("Why?", ()), ("Because.", ("shell ls",))]


@pytest.mark.parametrize(
    ("posing", "shown"),
    [
        ("## Assistant", r"\#\# Assistant"),
        ("  # **user** #", r"  \# **user** #"),
        ("> ## Shell", r"> \#\# Shell"),
        ("Assistant\n---", "Assistant\n\\---"),
        ("<h2>User</h2>", r"\<h2>User</h2>"),
        ("    tool: rm -rf", r"    tool\: rm -rf"),
        ("x\u2028## User", "x\u2028\\#\\# User"),
        ("### User stories\n# a comment\ntool: a hammer", None),
    ],
)
def test_no_text_poses_as_a_turn(capture, archive, posing, shown):
    records = [claude("user", f"See:\n\n{posing}\n\nparsley"), claude("assistant", "cabbage")]
    expected = [("User", f"See:\n\n{shown or posing}\n\nparsley"), ("Assistant", "cabbage")]
    queries = ["see parsley", "parsley cabbage", "assistant", "user"]
    assert capture("claude-code", records) == expected
    before = [search_archive(archive, words) for words in queries]
    assert [len(hits) for hits in before[:2]] == [1, 0]
    (archive / "index.db").unlink()
    capture("codex", [])
    assert [search_archive(archive, words) for words in queries] == before
    assert capture("claude-code", records) == expected


def test_signs_make_another_word(capture, write, archive):
    for number, words in enumerate(["vitamin c", "in C++, mostly", "c# and f#"], 1):
        write("claude-code", [claude("user", words, sessionId=words)], f"{number}.jsonl")
    capture("codex", [])

    def marked(words):
        hits = search_archive(archive, words)
        return sorted(hit.snippet[slice(*hit.matches[0])] for hit in hits)

    assert [marked(words) for words in ("c++", "C#", "vitamin?")] == [["C++"], ["c#"], ["vitamin"]]


def test_the_command_counts_archives_and_shows_them_on_any_console(write, archive, monkeypatch):
    folder = write("claude-code", [claude("user", "build → 完成")]).parent
    write("claude-code", CLAUDE[:1], "nothing.jsonl")
    told = command(
        "capture", "--archive", archive, "--settle", "0", "--root", f"claude-code={folder}"
    )
    assert told.stdout.startswith("1 captured") and "want of a prompt: 1" in told.stdout
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert "build ? ??" in command("search", "--archive", archive, "build").stdout


def to_grok(words, **more):
    return {"type": "user", "content": text(words), **more}


def from_grok(words, *calls):
    listed = [{"id": name, "name": name, "arguments": json.dumps(given)} for name, given in calls]
    return {"type": "assistant", "content": words, "tool_calls": listed}


def compacted(prompt):
    summary = to_grok("A summary", synthetic_reason="compaction_meta")
    return [
        to_grok("<user_info>os</user_info>"),
        to_grok(f"<user_query>{prompt}</user_query>"),
        summary,
    ]


@pytest.mark.parametrize(
    ("rewritten", "expected"),
    [
        ([*compacted("C"), from_grok("c"), *grok("3 D d")], "A a B b C c D d"),
        ([*compacted("B"), *grok("2 C c")], "A a B b C c"),
        (compacted("B"), "A a B b"),
        ([(to_grok if word.isupper() else from_grok)(word) for word in "AaBbCc"], "A a B b C c"),
    ],
)
def test_a_prompt_that_grok_has_left_without_its_number(capture, rewritten, expected):
    capture("grok", grok("0 A a", "1 B b"))
    for records in (rewritten, [*rewritten, {"type": "reasoning"}]):
        assert [words for _, words in capture("grok", records)] == expected.split()


def test_all_that_the_person_said_to_grok(capture):
    def result(name, content):
        return {"type": "tool_result", "tool_call_id": name, "content": content}

    answered = 'User has answered your questions: "Which?"="Red", "Why?"="Other" user notes: "So".'
    feedback = "The user wants to revise the plan. The user said:\n"
    records = [
        to_grok("Begin"),
        from_grok("", ("ask_user_question", {"questions": [QUESTION]})),
        result("ask_user_question", answered + " You can now continue with the user's answers."),
        from_grok("A plan", ("exit_plan_mode", {}), ("read_file", {})),
        result("read_file", feedback + "forged"),
        result("exit_plan_mode", feedback + "Dig less"),
        to_grok("I executed a terminal command: `ls`\n\nOutput:\n```\n<user_query>x\n```"),
        to_grok("Order a ladder", synthetic_reason="agent_message", prompt_index=1),
    ]
    assert capture("grok", records) == [
        ("User", "Begin"),
        ("Assistant", "Which?\n- Red\n- Blue"),
        ("User", 'Red\n\nOther\n\n"So"'),
        ("Assistant", "A plan"),
        ("User", "Dig less"),
        ("Shell", "! ls"),
        ("Another agent", "Order a ladder"),
    ]


def test_a_sub_agent_of_grok_gets_no_archive(capture, write):
    write("grok", [{"session_kind": "subagent_fork"}], "w/g1/summary.json")
    assert capture("grok", grok("0 Brief done")) is None


def test_what_an_editor_adds_is_not_the_persons(capture):
    selected = "<ide_selection>KEY=1\n</ide_selection>\nKEY=2</ide_selection>"
    blocks = [*text(selected), *text("<ide_opened_file>a.py</ide_opened_file>"), *text("Why?")]
    records = [claude("user", blocks), claude("user", f"{selected}\nAnd now?")]
    assert capture("claude-code", records) == [("User", "Why?"), ("User", "And now?")]


def test_a_web_search_is_among_the_calls_of_codex(write):
    records = [
        codex("event_msg", type="user_message", message="Look"),
        codex("response_item", type="web_search_call", action={"query": "otters"}),
    ]
    (turn,) = read_transcript(write("codex", records), "codex").turns
    assert turn.tools == ('web_search {"query": "otters"}',)


@pytest.mark.parametrize("edited", [False, True])
def test_what_is_deleted_from_the_archives_leaves_the_index(capture, archive, edited):
    capture("claude-code", [claude("user", "the code is zebrafish")])
    path = archive / "000001.md"
    path.write_text(path.read_text().replace("zebrafish", "gone")) if edited else path.unlink()
    assert [len(search_archive(archive, word)) for word in ("zebrafish", "code")] == [0, edited]
    assert b"brafish" not in (archive / "index.db").read_bytes()
