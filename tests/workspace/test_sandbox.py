import os
import shlex
import socket
import subprocess
import sys
import venv

import pytest
from support.programs import install_system_program
from support.workspace_harness import get_tool_results

from turnkeep import Rules
from turnkeep.testing import call

pytestmark = pytest.mark.services


@pytest.fixture
def run_sandboxed(harness):
    """Enable the sandbox, and return a function that runs a command without any approval."""
    install_system_program("bwrap", "bubblewrap")
    harness.workspace_options["sandbox"] = True

    async def run_command(command, **extra_args):
        return get_tool_results(
            await harness.run_turn(call("shell", command=command, **extra_args))
        )[0]

    return run_command


def build_python_command(code):
    return shlex.join([sys.executable, "-c", code])


async def test_sandboxed_command_needs_no_approval_even_when_tainted(harness, run_sandboxed):
    command = "mkdir out && echo 1 > out/a && echo 2 > /tmp/b && cat out/a /tmp/b"
    async with harness.build_agent(call("shell", command=command)) as agent:
        assert get_tool_results(await agent.run("Go", untrusted=True))[0].content == "1\n2"
    assert (await run_sandboxed(build_python_command("import msgspec; print(3)"))).content == "3"


async def test_sandbox_has_no_network(run_sandboxed):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect_code = f"import socket; socket.create_connection({server.getsockname()})"
        assert (
            "ConnectionRefusedError"
            in (await run_sandboxed(build_python_command(connect_code))).content
        )


async def test_secret_files_are_unreadable(harness, run_sandboxed, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "xyzzy")
    for name in (".env", "deep/server.key", "deep/.ssh/config", "../home/.netrc", "../other/a"):
        harness.write_file(name, "xyzzy")
    harness.write_file("private/plan", "xyzzy")
    harness.agent_options["rules"] = Rules(deny=["Read(private/**)"])
    (harness.root / "link").symlink_to(harness.directory / "other/a")
    result = await run_sandboxed(
        "cat link ~/.netrc ../other/a; grep -r xyz .; cp .env c; ln .env d; mv deep e; "
        "umount .env; cat .env c d e/server.key /proc/*/environ; echo end"
    )
    assert "end\n[The sandbox keeps secret" in result.content
    assert "xyzzy" not in result.content


async def test_outside_and_protected_paths_are_unwritable(harness, run_sandboxed):
    subprocess.run(["git", "init", "-q", harness.root], check=True)
    instructions = harness.write_file("docs/AGENTS.md", "original")
    migration = harness.write_file("migrations/1.sql", "original")
    harness.agent_options["rules"] = Rules(deny=["Edit(migrations/**)"])
    assert "keeps sub/.envrc read-only" in (await run_sandboxed("echo x > sub/.envrc")).content
    harness.write_file(
        "build.sh",
        "touch ../marker ~/marker .git/hooks/pre-commit; mv .git old; echo x > docs/AGENTS.md; "
        "mv docs old; rm migrations/*; echo x > .mcp.json; git status --short",
    )
    result = await run_sandboxed("bash build.sh")
    assert "?? docs/" in result.content
    assert "Creating .mcp.json needs approval" in result.content
    assert instructions.read_text() == migration.read_text() == "original"
    for name in ("../marker", "../home/marker", ".git/hooks/pre-commit", "old", ".mcp.json"):
        assert not os.path.exists(harness.root / name)


async def test_background_children_exit_with_the_command(run_sandboxed):
    assert (await run_sandboxed("setsid sleep 600 & echo started")).content == "started"
    assert "timed out" in (await run_sandboxed("sleep 600 & wait", timeout=0.5)).content


@pytest.mark.parametrize("command", ["rm -rf .", "rm *", "git clean -fd", "find . -delete"])
async def test_bulk_delete_requires_approval_unless_a_rule_allows_it(
    harness, run_sandboxed, command
):
    harness.write_file("a.txt", "")
    tool_call = call("shell", command=f"ls; {command}")
    assert await harness.get_gate_outcome(tool_call, decider="accept-edits") == "asks"
    assert (
        await harness.get_gate_outcome(tool_call, rules=Rules(allow=[f"Bash({command})"])) != "asks"
    )


async def test_rules_apply_in_the_sandbox_and_bypassing_it_requires_approval(
    harness, run_sandboxed
):
    harness.agent_options = {"rules": Rules(deny=["Bash(rm:*)"]), "decider": "accept-edits"}
    assert (await run_sandboxed("ls && rm a")).outcome == "denied"
    assert await harness.get_gate_outcome(call("shell", command="x=$(echo rm); $x a")) == "asks"
    assert await harness.get_gate_outcome(call("shell", command="ls", unsandboxed=True)) == "asks"


async def test_sed_script_may_mention_a_protected_name(harness, run_sandboxed):
    file = harness.write_file("a.txt", "See AGENTS.md")
    instructions = harness.write_file("AGENTS.md", "original")
    await run_sandboxed("sed -i 's/AGENTS.md/README/' a.txt")
    assert (await run_sandboxed("sed -i 's/original/x/' AGENTS.md")).outcome == "denied"
    assert (file.read_text(), instructions.read_text()) == ("See README", "original")


async def test_version_manager_shim_can_run_its_programs(harness, run_sandboxed, monkeypatch):
    manager = harness.directory / "home/.asdf"
    harness.write_file("../home/.asdf/installs/tool", "echo works")
    harness.write_file("../home/.asdf/shims/tool", f"#!/bin/sh\n. {manager}/installs/tool").chmod(
        0o755
    )
    monkeypatch.setenv("PATH", f"{manager}/shims:{os.environ['PATH']}")
    assert (await run_sandboxed("tool")).content == "works"


@pytest.mark.parametrize("directory", ["../notes", "~/linked"])
async def test_readable_directory_hides_secret_and_denied_files(harness, run_sandboxed, directory):
    for name in ("open.txt", "deep/.env", "deep/plan.sql"):
        harness.write_file(f"../notes/{name}", f"pin in {name}")
    (harness.directory / "home/linked").symlink_to(harness.directory / "notes")
    harness.workspace_options["readable"] = [directory]
    harness.agent_options["rules"] = Rules(deny=["Read(*.sql)"])
    assert (await run_sandboxed(f"grep -rhs pin {directory}/; true")).content == "pin in open.txt"


async def test_unsandboxed_script_taints_the_conversation(harness, run_sandboxed):
    async def get_taint(command, **extra_args):
        return (
            await harness.run_turn(
                call("shell", command=command, **extra_args), decider="allow-all"
            )
        ).taint

    assert not await get_taint("echo https://a.test")
    assert not await get_taint("git add . && git commit -m Done", unsandboxed=True)
    assert await get_taint(build_python_command("print(1)"), unsandboxed=True)


async def test_editable_install_is_empty_unless_readable_and_causes_no_warning(
    harness, run_sandboxed, monkeypatch
):
    environment = harness.directory / "venv"
    venv.create(environment, symlinks=True)
    source = harness.write_file("../library/src/library.py", "").parent
    (site_packages,) = environment.glob("lib/python*/site-packages")
    (site_packages / "library.pth").write_text(f"{source}\n")
    monkeypatch.setattr(sys, "prefix", str(environment))
    monkeypatch.syspath_prepend(source)
    code = "from importlib.util import find_spec; print(bool(find_spec('library')))"
    command = shlex.join([str(environment / "bin/python"), "-c", code])
    assert (await run_sandboxed(command)).content == "False"
    harness.workspace_options["readable"] = [source]
    assert (await run_sandboxed(command)).content == "True"
