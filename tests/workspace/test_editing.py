import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec import msgpack
from support.workspace_harness import WorkspaceHarness, get_tool_results

from turnkeep._internal.secret_registry import REDACTION_MARKER
from turnkeep.testing import call

BOM = b"\xef\xbb\xbf"


def make_edit_call(old, new, path="a.txt", **extra_args):
    return call("edit_file", path=path, old_string=old, new_string=new, **extra_args)


async def run_edit(harness, *args, **extra_args):
    return get_tool_results(
        await harness.run_turn(make_edit_call(*args, **extra_args), decider="accept-edits")
    )[0]


@pytest.mark.parametrize("bom", [b"", BOM])
@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b"\r"])
async def test_edits_preserve_the_line_ending_and_bom(harness, bom, ending):
    file = harness.write_file("a.txt", bom + ending.join([b"one", b"two", b"three"]))
    assert (
        await harness.call_tool("read_file", path="a.txt")
    ).content == "1\tone\n2\ttwo\n3\tthree"
    await run_edit(harness, "one\ntwo", "zero\none\n2")
    assert file.read_bytes() == bom + ending.join([b"zero", b"one", b"2", b"three"])
    await harness.call_tool("write_file", path="a.txt", content="new\ntext\n")
    assert file.read_bytes() == bom + b"new" + ending + b"text" + ending


async def test_unchanged_lines_keep_mixed_line_endings(harness):
    file = harness.write_file("a.txt", b"a\r\nb\nc\r\nd\n")
    await run_edit(harness, "a\nb\nc\nd", "a\nb\nC\nd")
    assert file.read_bytes() == b"a\r\nb\nC\r\nd\n"


async def test_ascii_edit_preserves_latin_1_bytes(harness):
    file = harness.write_file("a.txt", b"Ren\xe9\n" + b"\n" * 7 + b"x = 1\n")
    await run_edit(harness, "x = 1", "x = 2")
    assert "not UTF-8 (see line 1)" in (await run_edit(harness, "x = 2", "x = 'é'")).content
    rewrite = await harness.call_tool("write_file", path="a.txt", content="Ren\ufffd\n")
    assert rewrite.outcome == "failed"
    assert file.read_bytes() == b"Ren\xe9\n" + b"\n" * 7 + b"x = 2\n"


async def test_random_edits_change_only_the_matched_text(harness):
    rng = random.Random(0)
    for number in range(10):
        lines = [
            b"<%d>" % n + rng.choice([b"", b" \t", b"\xff", b"\x0c"]) + rng.choice([b"\n", b"\r\n"])
            for n in range(20)
        ]
        before = rng.choice([b"", BOM]) + b"".join(lines)
        old = f"<{rng.randrange(20)}>"
        file = harness.write_file(f"{number}.txt", before)
        await run_edit(harness, old, r"\1 $&", path=file.name)
        assert file.read_bytes() == before.replace(old.encode(), rb"\1 $&")


async def test_ambiguous_match_is_rejected_with_line_numbers(harness):
    file = harness.write_file("a.txt", "x = 1\ny\nx = 1\naaa\n")
    assert "at lines 1, 3." in (await run_edit(harness, "x = 1", "x = 2")).content
    assert "at lines 4, 4." in (await run_edit(harness, "aa", "b")).content
    assert file.read_text() == "x = 1\ny\nx = 1\naaa\n"
    await run_edit(harness, "x = 1", "x = 2", replace_all=True)
    assert file.read_text() == "x = 2\ny\nx = 2\naaa\n"


async def test_batch_with_a_missing_match_changes_nothing_and_shows_the_nearest_text(harness):
    text = "import os\n" + "pass\n" * 30 + "def total(items):\n\treturn sum(items)\n"
    file = harness.write_file("a.txt", text)
    mismatched_edit = {"old_string": "def total(items):\n    return sum(items)", "new_string": ""}
    result = await run_edit(harness, "import os", "import re", more_edits=[mismatched_edit])
    assert "Edit 2 of 2 failed" in result.content
    assert "32\tdef total(items):\n33\t\treturn sum(items)" in result.content
    assert file.read_text() == text


async def test_edit_of_a_stale_file_is_rejected_after_a_restart(harness):
    file = harness.write_file("a.txt", "one\ntwo\n")
    await harness.call_tool("read_file", path="./a.txt")
    file.write_text("one\n2\n")
    assert "has changed since you read it" in (await run_edit(harness, "one", "1")).content
    await harness.call_tool("read_file", path="a.txt")
    await run_edit(harness, "one", "1")
    await run_edit(harness, "1", "uno")
    assert file.read_text() == "uno\n2\n"


async def test_unread_file_is_not_overwritten(harness):
    file = harness.write_file("a.txt", "work\n")
    assert (
        "Read it before"
        in (await harness.call_tool("write_file", path="a.txt", content="")).content
    )
    assert file.read_text() == "work\n"


async def test_redaction_marker_never_overwrites_a_secret(harness):
    text = 'password = "hunter2hunter2"\ndebug = 0\n'
    file = harness.write_file("a.txt", text)
    redacted_text = text.replace("hunter2hunter2", REDACTION_MARKER)
    assert REDACTION_MARKER in (await harness.call_tool("read_file", path="a.txt")).content
    assert (
        await harness.call_tool("write_file", path="a.txt", content=redacted_text)
    ).outcome == "failed"
    assert (
        "hides a value" in (await run_edit(harness, redacted_text, redacted_text + "more")).content
    )
    await run_edit(harness, "debug = 0", "debug = 1")
    assert file.read_text() == text.replace("= 0", "= 1")
    assert "hunter2" not in await harness.dump_journal()


async def test_edit_preserves_file_mode_and_symlink(harness):
    file = harness.write_file("real.sh", "echo 1\n")
    file.chmod(0o751)
    (harness.root / "a.txt").symlink_to("real.sh")
    await run_edit(harness, "1", "2")
    assert (file.read_text(), file.stat().st_mode & 0o777) == ("echo 2\n", 0o751)
    assert (harness.root / "a.txt").is_symlink()
    assert sorted(os.listdir(harness.root)) == ["a.txt", "real.sh"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("utf16.txt", "UTF-16"),
        ("blob", "binary"),
        ("pipe", "not a regular file"),
        (".", "is a folder"),
        ("utf16.tx", "Beside it: utf16.txt"),
        ("blob/below", "Not a directory"),
        ("a\0b", "not a valid path"),
    ],
)
async def test_unreadable_path_error_names_the_cause(harness, path, cause):
    harness.write_file("utf16.txt", "text".encode("utf-16"))
    harness.write_file("blob", b"\0\1")
    os.mkfifo(harness.root / "pipe")
    assert cause in (await harness.call_tool("read_file", path=path)).content
    assert cause in (await run_edit(harness, "t", "u", path=path)).content


async def test_line_range_inside_a_private_key_is_redacted(harness):
    body = ["Ab1/" * 16] * 20
    harness.write_file(
        "a.txt", "\n".join(["-----BEGIN PRIVATE KEY-----", *body, "-----END PRIVATE KEY-----"])
    )
    page = await harness.call_tool("read_file", path="a.txt", offset=10, limit=1)
    assert page.content == f"10\t{REDACTION_MARKER}\n[Lines 10 to 10 of 22. Next: offset=11.]"


async def test_preview_equals_the_applied_diff(harness):
    harness.write_file("a.txt", "".join(f"line {n}\n" for n in range(1, 30)))
    more_edits = [{"old_string": "line 25\n", "new_string": ""}]
    async with harness.build_agent(
        make_edit_call("line 9", "nine\n9", more_edits=more_edits)
    ) as agent:
        conversation = agent.conversation()
        (question,) = (await conversation.run("Go")).pending_approvals
        preview = harness.workspace.preview(question)
        result_data = [
            event.data
            async for event in conversation.stream_resume(question.approve())
            if hasattr(event, "data")
        ]
    assert preview.startswith("--- a/a.txt\n+++ b/a.txt\n@@ -6,7 +6,8 @@\n line 6\n")
    assert "\n-line 9\n+nine\n+9\n line 10\n" in preview
    assert "\n-line 25\n" in preview
    assert [data["diff"] for data in result_data] == [preview]


async def test_undo_reverts_one_turn_at_a_time_and_informs_the_model(harness):
    file = harness.write_file("a.txt", BOM + b"1\r\n")
    await run_edit(harness, "1", "2")
    create = call("write_file", path="new/deep/b.txt", content="b")
    await harness.run_turn(
        make_edit_call("2", "3"), create, make_edit_call("3", "4"), decider="accept-edits"
    )
    await harness.run_turn("No edits here.")

    assert str(await harness.undo_turn()) == "Restored a.txt. Removed new/deep/b.txt."
    assert (file.read_bytes(), os.listdir(harness.root)) == (BOM + b"2\r\n", ["a.txt"])
    assert "Restored a.txt" in await harness.dump_journal()
    await harness.undo_turn()
    assert file.read_bytes() == BOM + b"1\r\n"
    assert str(await harness.undo_turn()) == "There is nothing to undo."


async def test_undo_never_overwrites_external_changes(harness):
    file_a = harness.write_file("a.txt", "1")
    file_b = harness.write_file("b.txt", "1")
    turn = await harness.run_turn(
        [make_edit_call("1", "2"), make_edit_call("1", "2", "b.txt")], decider="accept-edits"
    )
    file_a.write_text("mine")
    undone = await harness.undo_turn()
    assert (undone.restored, undone.kept) == (("b.txt",), ("a.txt",))
    assert (file_a.read_text(), file_b.read_text()) == ("mine", "1")
    file_a.write_text("2")
    assert (await harness.undo_turn(turn.turn_id)).restored == ("a.txt",)


async def test_undo_keeps_an_external_change_between_two_edits(harness):
    file = harness.write_file("a.txt", "1")

    def edit_externally(request):
        file.write_text("2 mine")
        return call("read_file", path="a.txt")

    await harness.run_turn(
        make_edit_call("1", "2"), edit_externally, make_edit_call("2", "3"), decider="accept-edits"
    )
    assert (await harness.undo_turn()).kept == ("a.txt",)
    assert file.read_text() == "2 mine"


async def test_undo_affects_only_its_own_workspace(harness):
    file = harness.write_file("a.txt", "1")
    await run_edit(harness, "1", "2")
    other_harness = WorkspaceHarness(harness.directory)
    other_harness.root = harness.directory / "home"
    assert (str(await other_harness.undo_turn()), file.read_text()) == (
        "There is nothing to undo.",
        "2",
    )


async def test_undo_log_is_accessible_only_to_its_owner(harness):
    harness.write_file("a.txt", "1")
    await run_edit(harness, "1", "2")
    log_paths = [harness.directory / "state/undo", *(harness.directory / "state/undo").rglob("*")]
    assert len(log_paths) == 6
    assert [path for path in log_paths if path.stat().st_mode & 0o077] == []


CRASH_SCRIPT = """
import asyncio, os, pathlib, sys
from support.workspace_harness import WorkspaceHarness
from turnkeep.testing import call

def replace_and_crash(temp_path, path, original=os.replace):
    if path.name != "a.txt" or sys.argv[2] == "after":
        original(temp_path, path)
    if path.name == "a.txt":
        os._exit(9)

os.replace = replace_and_crash
edit = call("edit_file", path="a.txt", old_string="1", new_string="1 more")
harness = WorkspaceHarness(pathlib.Path(sys.argv[1]))
asyncio.run(harness.run_turn(edit, decider="accept-edits"))
"""


@pytest.mark.parametrize("crash_point", ["before", "after"])
async def test_edit_interrupted_by_a_crash_is_reconciled_and_applied_once(harness, crash_point):
    file = harness.write_file("a.txt", "1")
    command = [sys.executable, "-c", CRASH_SCRIPT, harness.directory, crash_point]
    assert subprocess.run(command, cwd=Path(__file__).parents[1]).returncode == 9
    async with harness.build_agent() as agent:
        result = await agent.conversation("chat").resume()
    assert (result.status, get_tool_results(result)[0].content) == ("completed", "Edited a.txt.")
    assert (file.read_text(), os.listdir(harness.root)) == ("1 more", ["a.txt"])
    assert str(await harness.undo_turn()) == "Restored a.txt."
    assert file.read_text() == "1"


async def test_truncated_line_is_not_written_back(harness):
    file = harness.write_file("a.txt", "a" * 3000 + "\nold\n")
    displayed_line = (await harness.call_tool("read_file", path="a.txt")).content.split("\n")[0][2:]
    result = await harness.call_tool("write_file", path="a.txt", content=f"{displayed_line}\nnew\n")
    assert "would destroy" in result.content
    assert file.read_text() == "a" * 3000 + "\nold\n"


async def test_deleting_a_conversation_deletes_its_undo_log(harness):
    def read_undo_entries():
        return [path.read_bytes() for path in (harness.directory / "state").rglob("*.change")]

    for name in ("mine", "theirs"):
        harness.write_file(name, f"before {name}")
        change = call("edit_file", path=name, old_string="before", new_string="after")
        async with harness.build_agent(change, decider="accept-edits") as agent:
            await agent.conversation(name).run("Go")
    assert len(read_undo_entries()) == 2
    async with harness.build_agent() as agent:
        await agent.conversation("mine").delete()
    assert [b"before theirs" in content for content in read_undo_entries()] == [True]


async def test_custom_redaction_does_not_break_stale_file_detection(harness):
    harness.agent_options["redact"] = lambda text: re.sub(r"\d", "#", text)
    file = harness.write_file("2024.txt", "old")
    await harness.call_tool("read_file", path=file.name)
    assert (await harness.call_tool("write_file", path=file.name, content="new")).outcome == "ran"
    file.write_text("someone's")
    assert (
        "has changed"
        in (await harness.call_tool("write_file", path=file.name, content="x")).content
    )


async def test_interrupted_undo_still_removes_the_created_directories(harness):
    await harness.call_tool("write_file", path="new/deep/a.txt", content="text")
    (harness.root / "new/deep/a.txt").unlink()
    await harness.undo_turn()
    assert list(harness.root.iterdir()) == []


async def test_undo_log_entries_keep_their_stored_field_names(harness):
    await harness.call_tool("write_file", path="new/a.txt", content="text")
    (entry_path,) = (harness.directory / "state").rglob("*.change")
    entry = msgpack.decode(entry_path.read_bytes())
    assert re.fullmatch("[0-9a-f]{32}", entry.pop("after"))
    assert entry == {
        "path": os.fsencode(harness.root / "new/a.txt"),
        "name": "new/a.txt",
        "before": None,
        "new_folders": [os.fsencode(harness.root / "new")],
    }
