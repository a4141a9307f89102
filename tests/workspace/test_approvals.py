import pytest
from support.workspace_harness import get_tool_results

from turnkeep import Rules
from turnkeep.testing import call


def make_write_call(path):
    return call("write_file", path=path, content="new")


def make_read_call(path):
    return call("read_file", path=path)


@pytest.mark.parametrize(
    "rule", ["Edit", "write_file", "Edit(src/**)", "Edit(./src/*.py)", "Edit(/src/**/*.py)"]
)
async def test_routine_edit_requires_approval_unless_a_rule_allows_it(harness, rule):
    assert (
        await harness.get_gate_outcome(
            make_write_call("src/a.py"), rules=Rules(allow=["Edit(docs/**)"])
        )
        == "asks"
    )
    assert (
        await harness.get_gate_outcome(make_write_call("src/a.py"), rules=Rules(allow=[rule]))
        == "ran"
    )


@pytest.mark.parametrize(
    "path",
    [
        "../outside.txt",
        "outside_link/outside.txt",
        "outside_link/../outside.txt",
        "dangling",
        "~/notes",
        ".env",
        "deploy/.ENV.production",
        ".git/hooks/pre-commit",
        "src/../.git/config",
        ".mcp.json",
        "servers.json",
        ".turnkeep/config.toml",
        "docs/AGENTS.md",
        "custom/settings.toml",
    ],
)
async def test_sensitive_write_requires_approval_despite_wildcard_rules(harness, path):
    harness.workspace_options["protected"] = ["custom"]
    (harness.root / "outside_link").symlink_to(harness.directory / "home")
    (harness.root / "dangling").symlink_to(harness.directory / "created.txt")
    (harness.root / ".mcp.json").symlink_to("servers.json")
    rules = Rules(allow=["Edit", "write_file", "Edit(**)", "Edit(/**)"])
    assert (
        await harness.get_gate_outcome(make_write_call(path), rules=rules, decider="accept-edits")
        == "asks"
    )


@pytest.mark.parametrize("path", [".env", "link", "keys/server.pem", "../journal.db"])
async def test_every_read_tool_requires_approval_for_secret_and_outside_paths(harness, path):
    harness.write_file(".env", "A=1")
    harness.write_file("keys/server.pem", "")
    (harness.root / "link").symlink_to(".env")
    rules = Rules(allow=["Read", "Bash(cat:*)"])
    grep = call("grep", pattern="A", path=path)
    cat = call("shell", command=f"cat {path}")
    assert [
        await harness.get_gate_outcome(tool_call, rules=rules)
        for tool_call in (make_read_call(path), grep, cat)
    ] == ["asks"] * 3


async def test_ordinary_and_explicitly_allowed_files_need_no_approval(harness):
    for name in (".env.example", ".env/lib/site.py", "AGENTS.md", "a/.env", "../docs/a.txt"):
        harness.write_file(name, "text")
    rules = Rules(allow=["Read(./a/.env)", f"Read(/{harness.directory}/docs/**)"])
    for name in (".env.example", ".env/lib/site.py", "AGENTS.md", "a/.env", "../docs/a.txt"):
        assert await harness.get_gate_outcome(make_read_call(name), rules=rules) == "ran", name


@pytest.mark.parametrize("rule", ["Read(private/**)", "Read(./private/*)", "Read(plan.txt)"])
async def test_deny_rule_applies_through_symlinks_and_the_shell(harness, rule):
    harness.write_file("private/plan.txt", "text")
    (harness.root / "link").symlink_to("private/plan.txt")
    harness.agent_options = {"rules": Rules(deny=[rule]), "decider": "allow-all"}
    edit = call("edit_file", path="link", old_string="tex?", new_string="")
    for tool_call in (
        make_read_call("link"),
        edit,
        call("shell", command="cd private && head -1 p*.txt"),
    ):
        assert await harness.get_gate_outcome(tool_call) == "denied"


async def test_approval_does_not_cover_a_symlink_created_afterwards(harness):
    async with harness.build_agent(make_write_call("a.txt")) as agent:
        conversation = agent.conversation()
        (question,) = (await conversation.run("Go")).pending_approvals
        (harness.root / "a.txt").symlink_to(harness.directory / "outside.txt")
        result = await conversation.resume(question.approve())
    assert (result.status, get_tool_results(result)) == ("paused", [])
    assert not (harness.directory / "outside.txt").exists()


@pytest.mark.parametrize("tool", ["glob", "grep"])
async def test_search_without_ripgrep_reports_how_to_install_it(harness, monkeypatch, tool):
    monkeypatch.setenv("PATH", str(harness.root))
    result = await harness.call_tool(tool, pattern="a")
    assert result.outcome == "failed"
    assert "apt install ripgrep" in result.content


async def test_mcp_tokens_inside_the_workspace_are_secret(harness, monkeypatch):
    monkeypatch.setenv("TURNKEEP_HOME", str(harness.root / "state"))
    harness.write_file("state/mcp-oauth/oauth.sqlite3", "token")
    assert await harness.get_gate_outcome(make_read_call("state/mcp-oauth/oauth.sqlite3")) == "asks"
