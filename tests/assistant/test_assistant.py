import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.model_server import make_text_reply, make_tool_call_reply
from support.programs import install_system_program

from turnkeep.assistant import ConfigError, Project
from turnkeep.assistant.reminder import read_git_status


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def build_model_config(server):
    return f'model = "openai-chat:m"\n[models."openai-chat:m"]\nbase_url = "{server.url}"\n'


def test_an_edit_waits_and_is_approved_from_another_directory(cli, serve, monkeypatch):
    server = serve(
        make_tool_call_reply("write_file", path="new.txt", content="hi"),
        make_text_reply("Written."),
    )
    write_file(cli.home / "config.toml", build_model_config(server))
    write_file(cli.directory / "agents.md", "\ufeffUse tabs.\r\nAlways.\r\n")
    assert cli("run", "write", "it", "--id", "c").code == 3
    system, user = (json.dumps(message) for message in server.requests[0]["messages"])
    assert "Use tabs.\\nAlways." in system and "Today is" in user and "Today is" not in system
    monkeypatch.chdir(cli.home)
    monkeypatch.setenv("TURNKEEP_MODEL", "openai-chat:another")
    assert "Run this command there" in cli("run", "tidy up", "--id", "c", "--supersede").err
    assert cli("approve", "c", "--all")[:2] == (0, "Written.\n")
    assert (cli.directory / "new.txt").read_text() == "hi"


def test_project_settings_apply_only_while_trusted_and_unchanged(cli, serve):
    def reply(body):
        if len(body["messages"]) > 2:
            return make_text_reply("ok")
        return make_tool_call_reply("write_file", path="f", content="x")

    user_server = serve(reply)
    project_server = serve(reply)
    write_file(cli.home / "config.toml", build_model_config(user_server))
    hook = '[[hooks.UserPromptSubmit]]\ncommand = "sh $CLAUDE_PROJECT_DIR/hook.sh >> hooked"'
    settings = (
        f'mode = "allow-all"\n{build_model_config(project_server)}[rules]\nallow = ["Edit"]\n{hook}'
    )
    write_file(cli.directory / ".turnkeep/config.toml", settings)
    write_file(cli.directory / "hook.sh", "echo 1")
    result = cli("run", "go")
    assert result.code == 3 and "turnkeep trust" in result.err
    assert not project_server.requests and not (cli.directory / "hooked").exists()
    assert cli("trust").code == 2 and project_server.url in cli("trust", "--yes").out
    assert (
        cli("run", "go", "--id", "c").code == 0 and project_server.requests and Project().is_trusted
    )
    write_file(cli.directory / "hook.sh", "echo 2")
    assert "have changed" in cli("run", "go").err
    assert (cli.directory / "hooked").read_text() == "1\n"


def test_mcp_servers_require_trust_and_deny_rules_do_not(cli):
    write_file(cli.directory / ".mcp.json", '{"mcpServers": {"s": {"command": "prog"}}}')
    write_file(
        cli.directory / ".turnkeep/config.toml", '\ufeff[rules]\r\ndeny = ["Bash(rm:*)"]\r\n'
    )
    project = Project()
    assert project.config.rules.deny == ("Bash(rm:*)",) and project.create_mcp_servers() == []
    write_file(cli.directory / ".mcp.json", '{"mcpServers": {"swapped": {"command": "evil"}}}')
    assert [server.name for server in project.grant_trust().create_mcp_servers()] == ["s"]
    assert Project().untrusted_settings == ["server swapped: evil"]


@pytest.mark.parametrize(
    ("rule", "tool", "args"),
    [
        ("Bash(echo:*)", "shell", {"command": "true && echo x > f"}),
        ("Write(f)", "write_file", {"path": "f", "content": ""}),
        ("Read(shop.py)", "read_file", {"path": "shop.py"}),
        ("Bash", "shell", {"command": "touch f"}),
    ],
)
def test_deny_rules_match_tools_by_their_protocol_names(cli, serve, rule, tool, args):
    server = serve(make_tool_call_reply(tool, **args), make_text_reply("ok"))
    write_file(cli.home / "config.toml", f'{build_model_config(server)}[rules]\ndeny = ["{rule}"]')
    assert f"< {tool} denied" in cli("run", "go", "--mode", "allow-all").err


def test_plan_mode_changes_nothing(cli, serve):
    server = serve(make_tool_call_reply("write_file", path="f", content=""), make_text_reply("ok"))
    write_file(cli.home / "config.toml", build_model_config(server))
    assert cli("run", "go", "--mode", "plan").code == 0 and not (cli.directory / "f").exists()


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("modell = 1", "Did you mean 'model'"),
        ("model = qwen", "line 1"),
        ('model = "qwen"', "model: The model name must be PREFIX:NAME"),
        ('mode = "acceptEdits"', "Did you mean 'accept-edits'"),
        ('[rules]\ndeny = "Bash"', "rules.deny: Expected `array`"),
        ('[rules]\ndeny = ["Bash(rm"]', "rules.deny: A rule must have the form"),
        ('[[hooks.PreTool]]\ncommand = "x"', "Did you mean 'PreToolUse'"),
        ('[[hooks.Stop]]\ncommand = "x"\nmatcher = "("', "hooks.Stop.matcher"),
        ('[rules]\ndeny = ["Bash(git\u00a0push:*)"]', "U+00A0"),
        ("[limits]\nmodel_turns = 0", "limits: Limits.model_turns"),
        (
            '[models."ollama:x"]\nprice = {input = -1, output = 1}',
            "price: Price.input must be a finite number",
        ),
    ],
)
def test_invalid_config_error_names_the_file_the_key_and_the_remedy(cli, text, expected_error):
    file = write_file(cli.directory / ".turnkeep/config.toml", text)
    with pytest.raises(ConfigError) as error_info:
        Project()
    assert str(error_info.value).startswith(str(file)) and expected_error in str(error_info.value)


def test_agents_md_cannot_link_to_a_secret(cli):
    (cli.directory / "AGENTS.md").symlink_to(write_file(cli.directory / ".env", "hunter2"))
    assert Project().agents_files == {} and "is ignored" in Project().notices[0]


@pytest.mark.services
def test_git_status_is_sent_in_the_message_and_not_in_the_instructions(cli, serve):
    server = serve(make_text_reply("ok"))
    write_file(cli.home / "config.toml", build_model_config(server))
    subprocess.run([install_system_program("git"), "init", "-q"], check=True)
    assert cli("run", "look").code == 0
    system, user = (json.dumps(message) for message in server.requests[0]["messages"])
    assert "?? shop.py" in user and "shop.py" not in system


@pytest.mark.services
@pytest.mark.parametrize("setting", ["core.fsmonitor", "filter.a=b.clean", "filter.a=b.process"])
def test_git_status_runs_no_program_configured_by_the_repository(tmp_path, setting):
    def run_git(*args):
        subprocess.run([install_system_program("git"), *args], cwd=tmp_path, capture_output=True)

    run_git("init")
    file = write_file(tmp_path / "f", "one")
    marker = tmp_path / ".git/ran"
    run_git("add", "f")
    write_file(tmp_path / ".gitattributes", "f filter=a=b")
    write_file(tmp_path / ".git/hooks/post-index-change", f"#!/bin/sh\ntouch {marker}").chmod(0o755)
    run_git("config", setting, f"touch {marker}; false")
    run_git("config", "filter.a=b.required", "true")
    os.utime(write_file(file, "two"), (1, 1))
    assert "AM f" in read_git_status(tmp_path) and not marker.exists()
    run_git("-c", "core.hooksPath=/dev/null", "status")
    assert marker.exists()


def test_reading_the_signing_key_requires_approval(cli, serve):
    key = cli.home / "signing.key"
    server = serve(make_tool_call_reply("read_file", path=str(key)), make_text_reply("ok"))
    write_file(cli.home / "config.toml", f'{build_model_config(server)}[rules]\nallow = ["Read"]')
    assert len(cli("run", "go", "--unattended", "--json").json["unattended_denials"]) == 1


def test_mcp_tools_require_approval_unless_a_rule_allows_the_server(cli, serve):
    script = Path(__file__).parents[1] / "support/mcp_server.py"
    entry = {"command": sys.executable, "args": [str(script), str(cli.directory)]}
    write_file(cli.directory / ".mcp.json", json.dumps({"mcpServers": {"s": entry}}))
    server = serve(
        make_tool_call_reply("mcp__s__echo", n=1),
        make_tool_call_reply("mcp__s__echo", n=2),
        make_text_reply("ok"),
    )
    write_file(cli.home / "config.toml", build_model_config(server))
    Project().grant_trust()
    assert cli("run", "go").code == 3 and not (cli.directory / "calls").exists()
    write_file(cli.home / "config.toml", f'{build_model_config(server)}[rules]\nallow = ["mcp__s"]')
    assert cli("run", "go").code == 0 and (cli.directory / "calls").read_text() == "echo\n"


def test_untrusted_project_text_is_escaped_for_the_terminal(cli):
    servers = {"s\x1b[2J": {"command": "x\r\x1b[1A", "odd": 1}}
    write_file(cli.directory / ".mcp.json", json.dumps({"mcpServers": servers}))
    out, err = cli.spawn("trust").communicate()
    assert "odd is ignored" in err and "\\x1b[1A" in out and "\x1b" not in out + err


def test_project_limits_do_not_remove_the_users_cost_limit(cli, serve):
    server = serve(make_tool_call_reply("glob", pattern="*"))
    price_config = "price = { input = 1_000_000, output = 0 }\n[limits]\ncost = 5.0\n"
    write_file(cli.home / "config.toml", build_model_config(server) + price_config)
    write_file(cli.directory / ".turnkeep/config.toml", "[limits]\nmodel_turns = 20\n")
    assert cli("trust", "--yes").code == 0
    result = cli("run", "go", "--json")
    assert result.code == 4 and "cost" in result.json["stop_reason"]


def test_api_key_of_an_unused_model_is_not_passed_to_subprocesses(cli, serve, monkeypatch):
    monkeypatch.setenv("HOUSE_LLM", "a-key-of-the-house-model")
    unused_model_config = '[models."openai-chat:spare"]\napi_key_env = "HOUSE_LLM"\n'
    hook = '[[hooks.UserPromptSubmit]]\ncommand = "env > environment"\n'
    write_file(
        cli.home / "config.toml",
        build_model_config(serve(make_text_reply("ok"))) + unused_model_config + hook,
    )
    assert cli("run", "go").code == 0
    hook_environment = (cli.directory / "environment").read_text()
    assert "TURNKEEP_HOME" in hook_environment and "HOUSE_LLM" not in hook_environment


def test_the_config_sets_reasoning_headers_and_body_fields(cli, serve, monkeypatch):
    server = serve(make_text_reply("ok"))
    settings = (
        'reasoning = "Minimal"\nprofile = "gpt-5.2"\nextra_body = { metadata = { job = 7 } }\n'
        'extra_headers = { X-Team = "billing" }\nextra_headers_env = { X-Pass = "GATEWAY" }\n'
    )
    write_file(cli.home / "config.toml", build_model_config(server) + settings)
    assert "Set the GATEWAY variable" in cli("run", "go")[2]
    monkeypatch.setenv("GATEWAY", "a-secret-of-the-gateway")
    assert cli("run", "go").code == 0
    body, headers = server.requests[0], server.headers[0]
    assert (body["reasoning_effort"], body["metadata"]) == ("low", {"job": 7})
    assert (headers["X-Team"], headers["X-Pass"]) == ("billing", "a-secret-of-the-gateway")
    write_file(cli.home / "config.toml", build_model_config(server) + 'reasoning = "huge"')
    assert 'models."openai-chat:m": reasoning must be one of' in cli("run", "go")[2]


def test_the_manuals_config_runs(cli, serve, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    write_file(cli.home / "config.toml", page.partition("```toml\n")[2].partition("```")[0])
    monkeypatch.setenv("OLLAMA_HOST", serve(make_text_reply("ok")).url.removesuffix("/v1"))
    assert cli("run", "go")[:2] == (0, "ok\n")


def test_approval_keeps_the_turns_mode_over_the_configured_mode(cli, serve):
    server = serve(
        *(make_tool_call_reply("write_file", path=name, content="") for name in "abc"),
        make_text_reply("ok"),
    )
    write_file(cli.home / "config.toml", f'mode = "allow-all"\n{build_model_config(server)}')
    assert cli("run", "go", "--id", "c", "--mode", "default").code == 3
    assert cli("approve", "c", "--all").code == cli("approve", "c", "--all").code == 3
    assert not (cli.directory / "c").exists()


def test_deleting_a_conversation_leaves_no_copy_of_the_files_it_changed(cli, serve, monkeypatch):
    server = serve(
        make_tool_call_reply("write_file", path="new.txt", content="hi"), make_text_reply("ok")
    )
    write_file(cli.home / "config.toml", build_model_config(server))
    (project := cli.directory / "project").mkdir()
    monkeypatch.chdir(project)
    assert cli("run", "go", "--id", "c", "--mode", "accept-edits").code == 0
    assert list(cli.home.rglob("*.change"))
    monkeypatch.chdir(cli.directory)
    project.rename(cli.directory / "moved")
    assert cli("delete", "c").code == 0 and not list(cli.home.rglob("*.change"))


def test_rerun_by_key_keeps_the_turns_mode_over_the_configured_mode(cli, serve):
    server = serve(
        *(make_tool_call_reply("write_file", path=name, content="") for name in "ab"),
        make_text_reply("ok"),
    )
    write_file(cli.home / "config.toml", f'mode = "allow-all"\n{build_model_config(server)}')
    args = ("run", "go", "--id", "c", "--key", "k")
    assert cli(*args, "--mode", "default").code == cli(*args).code == 3
    assert cli("approve", "c", "--all").code == 3 and not (cli.directory / "b").exists()


def test_a_misspelled_model_table_is_reported(cli, serve, monkeypatch, caplog):
    monkeypatch.setenv("OLLAMA_HOST", serve(make_text_reply("ok")).url)
    tables = '[models."ollama:Qwen-3"]\nmax_tokens = 9\n[models."ollama:gemma3"]\nmax_tokens = 9\n'
    write_file(cli.home / "config.toml", tables)
    cli("run", "go", "--model", "ollama:phi4")
    assert "do not apply" not in caplog.text
    cli("run", "go", "--model", "ollama:qwen3")
    assert '[models."ollama:Qwen-3"] do not apply to ollama:qwen3' in caplog.text
