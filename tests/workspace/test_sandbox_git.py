import os
import subprocess
import time

import pytest
from support.programs import install_system_program
from support.workspace_harness import get_tool_results

from turnkeep import Rules
from turnkeep.assistant import Assistant, Project
from turnkeep.assistant.rule_suggestions import suggest_allow_rules
from turnkeep.assistant.saved_rules import save_allow_rules
from turnkeep.testing import ScriptedModel, call

pytestmark = pytest.mark.services

COMMIT = "git commit -q --allow-empty -m Done"


def run_git(directory, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=directory, text=True)


@pytest.fixture(autouse=True)
def repository(harness):
    """Make the workspace a sandboxed repository, in which rules allow adding and committing."""
    install_system_program("bwrap", "bubblewrap")
    harness.workspace_options["sandbox"] = True
    harness.agent_options["rules"] = Rules(allow=["Bash(git add:*)", "Bash(git commit:*)"])
    harness.write_file("../home/.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    harness.write_file(".gitignore", "*.log\n.env\n")
    for name in ("top.txt", "package/a.txt"):
        harness.write_file(name, "one\n")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        run_git(harness.root, *arguments)
    return harness.root


async def run_command(harness, command, **extra_args):
    return get_tool_results(await harness.run_turn(call("shell", command=command, **extra_args)))[0]


async def get_unsandboxed_outcome(harness, command, **options):
    tool_call = call("shell", command=command, unsandboxed=True)
    return await harness.get_gate_outcome(tool_call, **options)


@pytest.mark.parametrize("directory", ["project/package", "linked", "linked/package"])
async def test_git_reads_work_below_the_top_level_and_in_a_worktree(harness, repository, directory):
    run_git(repository, "worktree", "add", "-q", "../linked")
    harness.write_file("untracked.txt", "xyzzy")
    harness.root = harness.directory / directory
    index = (repository / ".git/index").read_bytes()
    result = await run_command(
        harness, "touch new debug.log; git status -s; git log --format=%s; git diff --stat"
    )
    assert result.content == "?? new\nFirst"
    assert "xyzzy" not in (await run_command(harness, f"cat {repository}/untracked.txt")).content
    for command in (COMMIT, "git checkout -b topic/x"):
        assert "set unsandboxed" in (await run_command(harness, command)).content
    assert (repository / ".git/index").read_bytes() == index


async def test_preparing_the_sandbox_runs_no_filter_of_the_repository(harness, repository):
    # Git reads a file that is newer than the index again, through its filter.
    future = time.time() + 1_000
    os.utime(file := repository / "package/a.txt", (future, future))
    run_git(repository, "add", ".")
    marker = harness.directory / "marker"
    run_git(repository, "config", "filter.mark.clean", f"touch {marker} 2>/dev/null; cat")
    harness.write_file(".gitattributes", "* filter=mark\n")
    harness.root = file.parent
    assert (await run_command(harness, "git status -suno")).content == "(no output)"
    assert not marker.exists()


async def test_a_git_file_cannot_mount_an_unrelated_repository(harness, repository):
    harness.root = harness.write_file("../download/.git", f"gitdir: {repository}/.git\n").parent
    assert "First" not in (await run_command(harness, "git log")).content


@pytest.mark.parametrize(
    "command",
    [
        "git commit --allow-empty -m \"$(cat <<'EOF'\nFix it\n\nDon't (ever) push.\nEOF\n)\"",
        "git add -A && git commit --allow-empty -m 'See https://example.com/1' -m push",
        "git commit --allow-empty -F - <<'EOF'\nSee https://example.com/1\nEOF",
    ],
)
async def test_a_commit_with_any_message_is_allowed_and_does_not_taint(harness, command):
    turn = await harness.run_turn(call("shell", command=command, unsandboxed=True))
    assert get_tool_results(turn)[0].outcome == "ran" and not turn.taint


@pytest.mark.parametrize(
    "command",
    [
        f"{COMMIT} && make",
        "git commit -m $(make)",
        f"GIT_DIR=other {COMMIT}",
        "git -c core.hooksPath=package commit -m Done",
        f"cd package && {COMMIT}",
        "git commit -aF.env",
        "git commit --file=../home/.gitconfig",
        "git add -f .",
    ],
)
async def test_a_prefix_rule_allows_no_other_program_repository_or_secret(harness, command):
    harness.write_file(".env", "PIN=1")
    assert await get_unsandboxed_outcome(harness, command) == "asks"


@pytest.mark.parametrize(
    ("directory", "key", "value"),
    [
        (".", "core.hooksPath", "scripts"),
        (".", "core.fsmonitor", "scripts/pre-commit"),
        (".", "filter.strip.clean", "python -m strip"),
        (".", "gpg.program", "scripts/pre-commit"),
        (".", "include.path", "../settings"),
        ("node_modules/library", "filter.strip.clean", "make"),
    ],
)
async def test_a_program_that_git_would_run_needs_its_own_rule(harness, directory, key, value):
    harness.write_file("scripts/pre-commit", "#!/bin/sh\n").chmod(0o755)
    run_git(harness.root, "init", "-q", directory)
    assert await get_unsandboxed_outcome(harness, COMMIT) == "ran"
    run_git(harness.root / directory, "config", key, value)
    assert await get_unsandboxed_outcome(harness, COMMIT) == "asks"
    if key == "core.hooksPath":
        rules = Rules(allow=["Bash(git commit:*)", "Bash(git hook run pre-commit)"])
        assert await get_unsandboxed_outcome(harness, COMMIT, rules=rules) == "ran"


async def test_programs_in_the_workspaces_path_never_run_outside_the_sandbox(harness, monkeypatch):
    marker = harness.directory / "marker"
    for name in ("git", "bash", "bwrap", "rg"):
        harness.write_file(f".venv/bin/{name}", f"#!/bin/sh\ntouch {marker}").chmod(0o755)
    monkeypatch.setenv("PATH", f"{harness.root}/.venv/bin:{os.environ['PATH']}")
    assert await get_unsandboxed_outcome(harness, COMMIT) == "ran"
    await run_command(harness, "true")
    await harness.call_tool("glob", pattern="*")
    assert not marker.exists()


async def test_a_deletion_asks_only_if_undo_cannot_revert_it(harness):
    for name in (".pytest_cache/a", "node_modules/a/b", "build/a"):
        harness.write_file(name, "")
    os.truncate(harness.write_file("data/large", ""), 17 * 2**20)
    for command in ("rm -r data", "echo > data/large", "mv node_modules/a/b .", "rm -r $X"):
        assert await harness.get_gate_outcome(call("shell", command=command)) == "asks", command
    result = await run_command(harness, "rm -rf .pytest_cache build; echo gone > top.txt")
    assert result.outcome == "ran" and "cannot" not in result.content
    assert (await harness.undo_turn()).restored == ("build/a", "top.txt")


async def test_every_way_to_name_an_uncovered_file_asks_although_edits_are_allowed(harness):
    harness.agent_options["rules"] = Rules(allow=["Edit"])
    for name in ("data/large", "large", "node_modules/a", "a.tmp", "b.tmp"):
        harness.write_file(name, "")
    assert await harness.get_gate_outcome(call("shell", command="echo a.tmp | xargs rm")) == "ran"
    os.truncate(harness.root / "data/large", 17 * 2**20)
    for command in (
        'for name in data/*; do rm "$name"; done',
        'for name in data/*; do echo > "$name"; done',
        "name=data/large; echo > $name",
        "REMOVE=rm; $REMOVE -rf data",
        "ls data/* | xargs rm",
        "find data -type f -exec rm {} +",
        "rm data/{large,small}",
        'cd "$PWD/data" && rm large',
        "cp large data/",
        "mv large data",
        "mv -t package top.txt data/large",
        "rsync -a --delete package/ data",
        "dd if=large of=data/large",
        "ln -sf x data/large",
        "sqlite3 data/large 'drop table users'",
        "echo > data/large",
    ):
        assert await harness.get_gate_outcome(call("shell", command=command)) == "asks", command
    command = 'cp top.txt data; name=large; rm $name; for path in *.tmp; do rm "$path"; done'
    assert await harness.get_gate_outcome(call("shell", command=command)) == "ran"


async def test_rules_apply_to_the_value_of_a_constant(harness):
    harness.agent_options["rules"] = Rules(deny=["Bash(rm:*)"])
    expected_outcomes = {
        "PRINT=echo; $PRINT 1": "ran",
        'n=3 && echo "$((n+1)) ${n}"': "ran",
        "PROGRAM=rm; $PROGRAM top.txt": "denied",
        "PROGRAM=echo; PROGRAM=rm; $PROGRAM top.txt": "asks",
        "PROGRAM=echo; read PROGRAM <<< rm; $PROGRAM top.txt": "asks",
        "false && PROGRAM=echo; $PROGRAM rm top.txt": "asks",
        "PROGRAM=echo & $PROGRAM rm top.txt": "asks",
        "$PROGRAM rm top.txt; PROGRAM=echo": "asks",
    }
    assert {
        command: await harness.get_gate_outcome(call("shell", command=command))
        for command in expected_outcomes
    } == expected_outcomes


async def test_a_prefix_rule_does_not_commit_the_changes_of_a_tracked_secret_file(harness):
    harness.write_file("package/.env", "PIN=")
    run_git(harness.root, "add", "-f", "package/.env")
    assert await get_unsandboxed_outcome(harness, f"git add -A && {COMMIT} -a") == "ran"
    harness.write_file("package/.env", "PIN=1234")
    for command in ("git add -A", "git add package", "git commit -am Done", f"{COMMIT} package"):
        assert await get_unsandboxed_outcome(harness, command) == "asks", command
    assert await get_unsandboxed_outcome(harness, f"git add top.txt && {COMMIT}") == "ran"


async def test_a_prefix_rule_does_not_discard_changes_outside_the_workspace(harness):
    harness.agent_options["rules"] = Rules(allow=["Bash(git checkout:*)", "Bash(git switch:*)"])
    outside = harness.write_file("top.txt", "uncommitted")
    harness.root /= "package"
    for command in ("git checkout -qf", "git checkout -- :/", "git switch --discard-changes -c x"):
        assert await get_unsandboxed_outcome(harness, command) == "asks", command
    assert await get_unsandboxed_outcome(harness, "git checkout -b fix -q") == "ran"
    assert outside.read_text() == "uncommitted"


async def test_the_offered_rules_cover_the_hooks_of_a_later_commit(harness, monkeypatch):
    monkeypatch.setenv("TURNKEEP_HOME", str(harness.directory / "state"))
    harness.write_file(".git/hooks/pre-commit", "#!/bin/sh\necho checked").chmod(0o755)
    add, commit = (call("shell", command=text, unsandboxed=True) for text in ("git add .", COMMIT))
    assistant = Assistant(Project(harness.root), model=ScriptedModel(add))
    async with assistant.agent as agent:
        (question,) = (await agent.run("Go")).pending_approvals
    rules = suggest_allow_rules(assistant, question)
    assert rules == ("Bash(git add:*)", "Bash(git commit:*)", "Bash(git hook run pre-commit)")
    project = save_allow_rules(assistant.project, rules)
    async with Assistant(project, model=ScriptedModel(add, commit, "Done.")).agent as agent:
        assert get_tool_results(await agent.run("Go"))[1].content == "checked"


async def test_variables_need_no_approval_in_the_sandbox(harness):
    result = await run_command(harness, "n=3; PRINT=echo; $PRINT $((n+1))")
    assert result.content == "4"


async def test_protected_names_are_renamed_in_subdirectories(harness):
    harness.write_file(
        "build.sh", "mkdir -p a/b; echo x > a/b/AGENTS.md; git init -q package; chmod 111 a"
    )
    assert "Creating a/b/AGENTS.md needs" in (await run_command(harness, "sh build.sh")).content
    assert not any(map(os.path.exists, harness.root.glob("*/**/AGENTS.md")))
    assert not (harness.root / "package/.git").exists()


async def test_a_prefix_rule_does_not_cover_the_destructive_forms(harness):
    subcommands = ("branch", "checkout", "commit", "switch", "tag")
    rules = [f"Bash(git {name}:*)" for name in subcommands]
    harness.agent_options["rules"] = Rules(allow=[*rules, "Bash(git tag -d)"])
    for arguments in (
        "checkout -- top.txt", "checkout .", "checkout HEAD gone.txt", "checkout -qB x",
        "switch -f x", "commit --amend -m x", "commit -anm x", "commit --no-verify -m x",
        "branch -D x", "branch --force x", "tag -f v1",
    ):  # fmt: skip
        assert await get_unsandboxed_outcome(harness, f"git {arguments}") == "asks", arguments
    command = (
        "git checkout -b package HEAD && git switch -c fix && git checkout - && git branch -avv"
        " && git commit --allow-empty -mnew -m '- Add notes' && git tag v1 && git tag -d v1"
    )
    assert await get_unsandboxed_outcome(harness, command) == "ran"


async def test_undo_names_the_commit_that_remains(harness):
    harness.agent_options["decider"] = "allow-all"
    await run_command(harness, f"touch new; git add new; {COMMIT}", unsandboxed=True)
    head = run_git(harness.root, "rev-parse", "HEAD")[:7]
    undone = await harness.undo_turn()
    assert str(undone) == f"Removed new. Did not undo git's commit or checkout of {head}."


async def test_removing_a_secret_file_in_the_sandbox_gets_a_hint(harness):
    secret = harness.write_file(".env", "PIN=1234")
    assert "set unsandboxed" in (await run_command(harness, "rm .env")).content
    assert secret.exists()


async def test_an_option_that_names_an_uncovered_destination_asks(harness):
    os.truncate(harness.write_file("data/a.txt", ""), 17 * 2**20)
    for command in (
        "cp --target-directory=data package/a.txt",
        "cp -tdata package/a.txt",
        "mv package/a.txt -t data",
        "cp -rT package data",
        "sort top.txt -o data/a.txt",
    ):
        assert await harness.get_gate_outcome(call("shell", command=command)) == "asks", command
    command = "cp -t data top.txt && sort -o sorted.txt top.txt"
    assert await harness.get_gate_outcome(call("shell", command=command)) == "ran"
