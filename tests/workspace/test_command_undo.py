import asyncio
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from contextlib import closing
from datetime import timedelta

import pytest
from support.polling import async_wait_until

from turnkeep import Agent, Rules
from turnkeep.stores import open_store
from turnkeep.testing import ScriptedModel, call
from turnkeep.workspace import Undone, Workspace


def read_tree(root):
    """Return the mode and the content or link target of every path below `root`."""

    def read_content(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.read_bytes() if path.is_file() else None

    return {path: (path.lstat().st_mode, read_content(path)) for path in root.rglob("*")}


async def read_diff(harness):
    async with harness.build_agent() as agent:
        return await harness.workspace.diff(agent.conversation("chat"))


async def test_undo_restores_contents_modes_links_and_directories_exactly(harness):
    odd_names = ["-rf", ":(top)*", "two\nlines", 'q"\\ é', "git~1", os.fsdecode(b"caf\xe9")]
    for name in [*odd_names, "LICENSE", "to_directory", "to_file/a", "ignored/b", "local.cfg"]:
        harness.write_file(f"src/{name}", f"original {name!a}")
    harness.write_file(".gitignore", "ignored/\n*.cfg\n")
    harness.write_file(".gitattributes", "* text=auto eol=lf ident\n")
    harness.write_file("windows.txt", "$Id: x $\r\nb\r\n")
    harness.write_file("private.txt", "p").chmod(0o600)
    harness.write_file("run.sh", "true").chmod(0o755)
    (harness.root / "src/empty").mkdir(0o700)
    (harness.root / "link").symlink_to("run.sh")
    before = read_tree(harness.root)
    await harness.call_tool(
        "shell",
        command="mv src/LICENSE COPYING; cp -r src/to_file saved; rm -r src private.txt; "
        "mkdir -p src/to_directory/x; echo > src/to_file; sed -i s/b/c/ windows.txt; "
        "chmod -x run.sh; ln -sf windows.txt link; mkdir -p new/deep; echo 1 > new/deep/file",
    )
    assert "LICENSE: deleted" in await read_diff(harness)
    undone = await harness.undo_turn()
    assert read_tree(harness.root) == before and not (undone.kept or undone.irreversible)
    assert undone.removed == ("COPYING", "new/deep/file", "saved/a")
    assert await read_diff(harness) == "" and await harness.undo_turn() == Undone()


async def test_repositories_are_neither_changed_nor_consulted(harness):
    marker = harness.directory / "marker"
    settings = f'[core]\nfsmonitor = touch {marker}\n[filter "f"]\nclean = touch {marker}\n'
    for directory in (".", "vendor"):
        harness.write_file(f"{directory}/a.txt", "a")
        subprocess.run(["git", "init", "-q", harness.root / directory], check=True)
        harness.write_file(f"{directory}/.git/config", settings)
    harness.write_file("../home/.gitconfig", settings)
    harness.write_file(".gitattributes", "* filter=f\n")
    before = read_tree(harness.root)
    await harness.call_tool("shell", command="rm a.txt vendor/a.txt")
    assert (await harness.undo_turn()).restored == ("a.txt", "vendor/a.txt")
    assert read_tree(harness.root) == before and not marker.exists()


async def test_the_users_edits_before_and_after_a_command_survive_undo(harness):
    first, second, third = (harness.write_file(name, "one\n") for name in "abc")
    await harness.call_tool("shell", command="true")
    first.write_text("user\n")
    await harness.run_turn(
        call("shell", command="echo two | tee a b > d"),
        call("edit_file", path="a", old_string="two", new_string="three"),
        decider="allow-all",
    )
    second.write_text("user\n")
    third.write_text("user\n")
    diff = await read_diff(harness)
    assert "-user\n+three" in diff and "d: created" in diff and "c: " not in diff
    assert await harness.undo_turn() == Undone(("a",), ("d",), ("b",))
    assert first.read_text() == second.read_text() == third.read_text() == "user\n"
    (backup,) = (harness.directory / "state").glob("undo/*/replaced/*/d")
    assert backup.read_text() == "two\n"


PAUSED_COMMAND = "touch ../paused; while [ -e ../paused ]; do sleep 0.01; done"


async def test_a_file_that_the_user_saved_during_a_command_is_recoverable_after_undo(harness):
    file = harness.write_file("a", "original")
    commands = [call("shell", command=text) for text in ("echo model > a", PAUSED_COMMAND)]
    turn = asyncio.create_task(harness.run_turn(*commands, decider="allow-all"))
    await async_wait_until((harness.directory / "paused").exists)
    file.write_text("user")
    (harness.directory / "paused").unlink()
    await turn
    await harness.undo_turn()
    async with harness.build_agent() as agent:
        directory = harness.workspace.get_backup_directory(agent.conversation("chat"))
    assert [path.read_text() for path in sorted(directory.glob("*/a"))] == ["model\n", "user"]


async def test_deleting_a_conversation_deletes_the_mirror_after_other_commands_end(harness):
    harness.write_file("a", "a")
    async with harness.build_agent(call("shell", command="true"), decider="allow-all") as agent:
        await (deleted := agent.conversation("other")).run("Go")
        turn = asyncio.create_task(harness.call_tool("shell", command=f"rm a; {PAUSED_COMMAND}"))
        await async_wait_until((harness.directory / "paused").exists)
        await deleted.delete()
        (harness.directory / "paused").unlink()
        await turn
    assert not list((harness.directory / "state").glob("undo/snapshots-*/git"))
    assert (await harness.undo_turn()).restored == ("a",)


async def test_erasing_an_owner_deletes_the_mirror_without_the_agent(harness, monkeypatch):
    monkeypatch.setenv("TURNKEEP_HOME", str(state_directory := harness.directory / "state"))
    harness.write_file("upload", "personal data")
    model = ScriptedModel(call("shell", command="cat upload"), "Done.")
    tools = Workspace(harness.root, sandbox=False).tools
    async with Agent(model, tools=tools, store=harness.store, decider="allow-all") as agent:
        await agent.conversation("chat", owner="tenant").run("Go")
    assert list(state_directory.glob("undo/snapshots-*/git"))
    await (store := open_store(harness.store)).erase_owner("tenant")
    await store.aclose()
    assert not list(state_directory.glob("undo/snapshots-*/git"))


async def test_what_no_snapshot_covers_is_reported_and_never_removed(harness):
    harness.write_file(".env", "PIN=xyzzy")
    os.truncate(harness.write_file("large.bin", ""), 17 * 2**20)
    only_copy = harness.write_file("node_modules/deep/only", "copy")
    os.utime(only_copy, (0, 0))
    result = await harness.call_tool(
        "shell", command="rm .env; echo small > large.bin; mv node_modules/deep/only ."
    )
    assert "Undo cannot revert the changes to .env, large.bin, only." in result.content
    assert await harness.undo_turn() == Undone(irreversible=(".env", "large.bin", "only"))
    assert (harness.root / "only").exists() and (harness.root / "large.bin").exists()
    (git_directory,) = (harness.directory / "state").glob("undo/snapshots-*/git")
    listing = ["git", "--git-dir", git_directory, "cat-file", "--batch-all-objects", "--batch"]
    assert b"xyzzy" not in subprocess.check_output(listing)
    assert stat.S_IMODE(git_directory.stat().st_mode) == 0o700


async def test_undo_writes_neither_through_a_symlink_nor_into_an_open_database(harness):
    harness.write_file("directory/a", "a")
    (outside := harness.directory / "outside").mkdir()
    with closing(sqlite3.connect(harness.root / "app.db", autocommit=True)) as database:
        database.executescript("pragma journal_mode=wal; create table t(a)")
        await harness.call_tool("shell", command="rm -r directory; touch app.db")
    (harness.root / "directory").symlink_to(outside)
    undone = await harness.undo_turn()
    assert undone == Undone(kept=("directory/a",), irreversible=("app.db",))
    assert not os.listdir(outside)


async def test_rewind_reverts_one_turn_and_repeats_the_notice_of_an_earlier_undo(harness):
    file = harness.write_file("a", "0\n")
    for command in ("echo 1 > a", "echo 2 > a", "true"):
        await harness.call_tool("shell", command=command)
    await harness.undo_turn()
    async with harness.build_agent() as agent:
        fork, undone = await harness.workspace.rewind(agent.conversation("chat"))
        assert undone == Undone() and "Restored a." in (await fork.messages())[-1].text
        fork, _ = await harness.workspace.rewind(fork)
        assert "Restored" not in repr(await fork.messages()) and file.read_text() == "1\n"
        fork, undone = await harness.workspace.rewind(fork)
        assert undone.restored == ("a",) and file.read_text() == "0\n"
        assert not await fork.messages()


async def test_file_names_from_a_tainted_turn_do_not_become_trusted_input(harness):
    write = call("write_file", path="mail eve@example.com", content="")
    async with harness.build_agent(write, decider="allow-all") as agent:
        chat = agent.conversation("chat")
        await chat.run("Go", untrusted="a page")
        await harness.workspace.undo(chat)
        assert await chat.taint() == ("a page", "the names of changed files")


async def test_a_damaged_snapshot_is_rebuilt_and_missing_git_is_reported(harness, monkeypatch):
    harness.write_file("a", "a")
    await harness.call_tool("shell", command="true")
    next((harness.directory / "state").glob("undo/snapshots-*/git/index")).write_text("junk")
    await harness.call_tool("shell", command="rm a")
    assert (await harness.undo_turn()).restored == ("a",)
    (programs := harness.directory / "bin").mkdir()
    (programs / "bash").symlink_to(shutil.which("bash"))
    monkeypatch.setenv("PATH", str(programs))
    await harness.call_tool("shell", command="echo b > a")
    assert "has no snapshot" in str(await harness.undo_turn())


@pytest.mark.services
async def test_superseded_contents_are_deleted_from_the_snapshot(harness):
    for _ in range(9):
        harness.write_file("data.bin", os.urandom(15 * 2**20))
        await harness.call_tool("shell", command="true")
    files = [path for path in (harness.directory / "state").rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 80 * 2**20


@pytest.mark.services
async def test_large_assets_leave_room_for_source_files_in_the_snapshot(harness):
    for number in range(16):
        os.truncate(harness.write_file(f"assets/{number}.bin", ""), 16 * 2**20)
    harness.write_file("src/package/main.py", "pass")
    await harness.call_tool("shell", command="rm src/package/main.py")
    assert (await harness.undo_turn()).restored == ("src/package/main.py",)


@pytest.mark.services
async def test_a_command_whose_process_was_killed_can_be_undone(harness):
    first, second = (harness.write_file(name, "original") for name in "ab")
    program = f"""
from turnkeep import Agent
from turnkeep.testing import ScriptedModel, call
from turnkeep.workspace import Workspace
workspace = Workspace({str(harness.root)!r}, state_dir="../state", sandbox=False)
model = ScriptedModel(call("shell", command="rm a; kill -9 $PPID"))
agent = Agent(model, tools=workspace.tools, store={str(harness.store)!r}, decider="allow-all")
agent.conversation("chat").run_sync("Go")
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    time.sleep(2.1)
    second.write_text("user")
    assert (await harness.undo_turn()).restored == ("a",)
    assert (first.read_text(), second.read_text()) == ("original", "user")


@pytest.mark.parametrize("is_fork_pruned", [False, True])
async def test_pruning_keeps_the_undo_log_of_a_fork_or_original(
    harness, monkeypatch, is_fork_pruned
):
    monkeypatch.setenv("TURNKEEP_HOME", str(harness.directory / "state"))
    workspace = Workspace(harness.root, sandbox=False)
    allowed, pending = (call("write_file", path=path, content="x") for path in "ab")
    model = ScriptedModel(allowed, "One.", "Two.", pending)
    options = {"tools": workspace.tools, "store": harness.store, "rules": Rules(allow="Edit(a)")}
    async with Agent(model, **options) as agent:
        await (original := agent.conversation("chat")).run("First")
        await original.run("Second")
        fork, _ = await workspace.rewind(original)
        kept, pruned = (original, fork) if is_fork_pruned else (fork, original)
        await kept.run("Third")  # A paused conversation is not pruned.
        await (store := open_store(harness.store)).prune(timedelta(0))
        await store.aclose()
        assert (await workspace.undo(pruned)).removed == ()
        assert (await workspace.undo(kept)).removed == ("a",)
