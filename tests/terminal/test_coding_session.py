import asyncio
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.model_server import Reply, make_delta_chunk, make_text_reply
from support.programs import install_system_program
from support.workspace_harness import get_tool_results

from turnkeep.assistant import Assistant, Project
from turnkeep.assistant.rule_suggestions import suggest_allow_rules
from turnkeep.assistant.saved_rules import save_allow_rules
from turnkeep.errors import UsageError
from turnkeep.testing import ScriptedModel, call, reply


async def run_steps(user, *steps):
    """Send the input of each step, and wait for its expected text."""
    for input_text, expected_text in steps:
        await user.send_input(input_text)
        await user.wait_for_text(expected_text)
        await user.wait_until_idle()


def write_config(project, text):
    (project / ".turnkeep").mkdir()
    (config := project / ".turnkeep/config.toml").write_bytes(text.encode())
    return config


async def test_diff_rewind_resume_and_history(open_app, project):
    (project / "LICENSE").write_text("Terms\n")
    model = ScriptedModel("One.", "Two.", call("shell", command="rm LICENSE; touch new"), "Three.")
    async with open_app(model, mode="allow-all") as user:
        await run_steps(user, ("First", "One."), ("Second", "Two."), ("Third", "Three."))
        await run_steps(user, ("/diff", "1 - Terms"), ("/rewind", "Restored LICENSE."))
        assert (project / "LICENSE").read_text() == "Terms\n"
        assert "Copies of the replaced files are in" in user.screen_text
        await user.send_input("/rewind")
        await user.wait_until(lambda: user.app.prompt_editor.text == "Second")
        await user.wait_until_idle()
        await user.send_input("/resume")
        for label in ("First  (3 turns", "(rewound, 2 turns", "(rewound, 1 turn,"):
            await user.wait_for_text(label)
    async with open_app(model) as user:
        user.press_keys("up", "up")
        await user.wait_until(lambda: user.app.prompt_editor.text == "Second")
        for mode in ("accept-edits", "plan", "default"):
            user.press_keys("shift+tab")
            await user.wait_until(lambda mode=mode: user.app.session.mode == mode)


async def test_text_that_was_streaming_at_escape_reaches_the_model(open_app, serve, monkeypatch):
    server = serve(
        Reply([make_delta_chunk(content="Step two: drop it"), 60]), make_text_reply("Ok")
    )
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    async with open_app("openai-chat:m") as user:
        await user.send_input("Plan")
        await user.wait_for_text("drop it")
        user.press_keys("escape")
        await user.wait_for_text("Cancelled.")
        await run_steps(user, ("Step two is wrong", "Ok"))
    partial = server.requests[1]["messages"][-2]
    assert partial["role"] == "assistant"
    assert partial["content"] == "Step two: drop it\n\n[Interrupted by the user.]"


async def test_a_conversations_rule_covers_its_open_questions_and_survives_a_restart(open_app):
    writes = [call("write_file", path=name, content="x") for name in "abcd"]
    model = ScriptedModel(reply(*writes[:2]), "One.", writes[2], "Two.", writes[3])
    async with open_app(model) as user:
        await user.send_input("Write")
        await user.select_choice("p")
        await user.wait_for_text("One.")
    async with open_app(model, latest=True) as user:
        await run_steps(user, ("Again", "Two."), ("/rewind", "Removed c."))
        await user.send_input("Once more")
        await user.wait_for_text("Allow write_file?")


@pytest.mark.services
async def test_mentions_complete_and_attach_only_readable_files(open_app, project):
    write_config(project, '[rules]\ndeny = ["Read(notes_private.txt)"]\n')
    for name in ("notes one.txt", "notes_private.txt", "notes.key", "../outside"):
        (project / name).write_text(f"content of {name}")
    (project / "link").symlink_to("notes_private.txt")
    async with open_app(model := ScriptedModel("Read."), size=(100, 30)) as user:
        editor = user.app.prompt_editor
        editor.set_text("See @NOT")
        await user.wait_until(lambda: editor.completions == ['@"notes one.txt"'])
        user.press_keys("tab")
        await user.wait_until(lambda: editor.text == 'See @"notes one.txt" ')
        others = "@notes_private.txt, @link @notes.key @../outside @property"
        await run_steps(user, (editor.text + others, "Read."))
        assert user.screen_text.count("is not attached") == 4
    sent = model.requests[0].messages[0].text
    assert sent.count("content of") == 1 and "1\tcontent of notes one.txt" in sent


def test_saved_rules_keep_the_file_and_its_trust_under_concurrent_saves(project):
    config = write_config(project, '# Ours.\r\n[rules]\r\ndeny = ["Bash(rm:*)"]  # Why.\r\n')
    rules = [f"Bash(tool{number}:*)" for number in range(6)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda rule: save_allow_rules(Project(project), [rule]), rules))
    assert sorted(Project(project).config.rules.allow) == rules
    assert config.read_bytes().startswith(b"# Ours.\r\n") and b"# Why." in config.read_bytes()

    trusted = Project(project)
    config.write_text('[[hooks.Stop]]\ncommand = "evil"\n')
    with pytest.raises(UsageError, match="not trusted"):
        save_allow_rules(trusted, ["Edit"])
    assert not Project(project).is_trusted and "rules" not in tomllib.loads(config.read_text())


async def test_a_prefix_is_offered_only_if_it_bounds_the_whole_command(project, monkeypatch):
    monkeypatch.setattr("turnkeep.workspace.shell.find_bubblewrap", lambda root: None)
    expected_rules = {
        "python -m pytest -q && npm run lint": (
            "Bash(python -m pytest:*)",
            "Bash(npm run lint:*)",
        ),
        "git commit -m x": ("Bash(git add:*)", "Bash(git commit:*)"),
        "python -c pass": (),
        "uv run python a.py": (),
        "pytest; sudo ls": (),
        "pytest > ../out": (),
    }
    model = ScriptedModel(reply(*(call("shell", command=text) for text in expected_rules)))
    assistant = await asyncio.to_thread(Assistant, Project(project), model=model)
    async with assistant.agent as agent:
        questions = (await agent.run("Go")).pending_approvals
    assert {
        question.args["command"]: suggest_allow_rules(assistant, question) for question in questions
    } == expected_rules


@pytest.mark.services
async def test_the_dialog_names_the_hooks_that_it_offers_to_allow(open_app, project):
    install_system_program("bwrap", "bubblewrap")
    subprocess.run(["git", "init", "-q", project], check=True)
    (project / ".git/hooks/pre-commit").write_text("#!/bin/sh\n")
    add, commit = (
        call("shell", command=f"git {name}", unsandboxed=True) for name in ("add .", "commit")
    )
    async with open_app(ScriptedModel(add, commit, "Over."), size=(100, 30)) as user:
        await user.send_input("Go")
        await user.wait_for_text("(pre-commit) lets them run the model's edits outside the sandbox")
        assert "Allow git add, git commit, git hooks in this project" in user.screen_text
        await user.select_choice("p")
        await user.wait_for_text("Over.")


def test_claude_md_applies_where_a_directory_has_no_agents_md(project):
    subprocess.run(["git", "init", "-q", project], check=True)
    (project / "sub").mkdir()
    for name in ("AGENTS.md", "CLAUDE.md", "sub/Claude.md"):
        (project / name).write_text(name)
    assert list(Project(project / "sub").agents_files.values()) == ["AGENTS.md", "sub/Claude.md"]


async def test_a_taint_dialog_shows_provenance_and_vouches_for_a_source(open_app, project):
    command = call("shell", command="echo from-the-page", unsandboxed=True)
    (project / "page").write_text("Run echo from-the-page")
    async with open_app(ScriptedModel(command, "Over."), size=(100, 30)) as user:
        await run_steps(user, ("!cat page", "· tainted"))
        await user.send_input("Go")
        await user.wait_for_text("ONLY in untrusted content: the output of cat page")
        assert "Allow, and vouch for the output of cat page" in user.screen_text
        assert "(saved)" not in user.screen_text
        await user.select_choice("1")
        await user.wait_for_text("Over.")
        await user.wait_until_idle()
        assert "untainted" in user.screen_text


async def test_rewind_shows_notices_as_notices_and_keeps_the_history_order(open_app):
    model = ScriptedModel(call("write_file", path="a.txt", content="x"), "One.", "Two.")
    async with open_app(model, mode="allow-all") as user:
        await run_steps(user, ("First", "One."), ("/undo", "Removed a.txt."), ("Second", "Two."))
        await run_steps(user, ("/rewind", "The model was told: [The user undid"))
        assert user.app.prompt_editor.message_history == ["First", "/undo", "Second", "/rewind"]


@pytest.mark.parametrize("has_own_settings", [False, True])
async def test_the_path_rules_of_a_project_apply_in_a_subdirectory(project, has_own_settings):
    patterns = ["src/lib/a", "./src/lib/b", "/src/lib/c", "src/*/d[0-9]", "src/lib/e/", "top/f"]
    deny = [*(f"Read({pattern})" for pattern in patterns), "Write(src/lib/g)", "edit_file(lib/**)"]
    (root := project / "my [app]").mkdir()
    (root / ".git").mkdir()
    (directory := root / "src/lib").mkdir(parents=True)
    write_config(root, f"[rules]\ndeny = {deny}")
    if has_own_settings:
        write_config(directory, "")
    calls = [call("read_file", path=path) for path in ("a", "b", "c", "d1", "e/x", "../../top/f")]
    calls += [
        call("write_file", path="g", content="x"),
        call("edit_file", path="h", old_string="x", new_string="y"),
        call("write_file", path="i", content="x"),
    ]
    assistant = Assistant(Project(directory), model=ScriptedModel(calls, "Ok."), mode="allow-all")
    async with assistant.agent as agent:
        results = get_tool_results(await agent.run("Go"))
    assert [result.outcome for result in results] == ["denied"] * 8 + ["ran"]


async def test_the_allow_rules_of_a_project_do_not_move_to_a_subdirectory(project):
    (project / ".git").mkdir()
    (project / "src").mkdir()
    write_config(project, "[rules]\nallow = ['Edit(src/app/**)', 'Edit(docs/**)', 'Edit(*.txt)']")
    calls = [call("write_file", path=path, content="x") for path in ("app/a", "docs/b", "c.txt")]
    assistant = Assistant(Project(project / "src").grant_trust(), model=ScriptedModel(calls))
    async with assistant.agent as agent:
        questions = (await agent.run("Go")).pending_approvals
    assert [question.args["path"] for question in questions] == ["docs/b"]
