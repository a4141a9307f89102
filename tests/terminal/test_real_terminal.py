"""Operates the installed command in tmux, against a model server on the loopback interface."""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager

import pytest
from support.model_server import make_text_reply, make_tool_call_reply
from support.programs import install_system_program

pytestmark = pytest.mark.services

FILE_NAMES = ("a.py", "b.py", "c.py")


class Terminal:
    """A tmux server of its own, which listens on `socket_path`."""

    def __init__(self, socket_path):
        self._prefix = ["tmux", "-S", socket_path, "-f", os.devnull]

    def run_tmux(self, *arguments):
        return subprocess.check_output([*self._prefix, *arguments], text=True)

    def wait_for_text(self, *texts):
        """Return the screen as soon as it shows one of `texts`."""
        deadline = time.monotonic() + 60
        while True:
            screen = self.run_tmux("capture-pane", "-p")
            if any(text in screen for text in texts):
                return screen
            assert time.monotonic() < deadline, screen
            time.sleep(0.1)

    def send_message(self, text):
        self.wait_for_text("Ask, ! to run")
        self.run_tmux("send-keys", "-l", text)
        self.run_tmux("send-keys", "Enter")

    def answer_dialogs(self, key, final_text):
        """Press `key` in each dialog until `final_text` appears, and return the dialogs' titles."""
        titles = []
        while final_text not in (screen := self.wait_for_text("Allow once", final_text)):
            titles.append(next(row for row in screen.splitlines() if "─ Allow" in row).split()[2])
            while f"Allow {titles[-1]}" in self.run_tmux("capture-pane", "-p"):
                time.sleep(0.6)  # A dialog ignores keys until the input has paused.
                self.run_tmux("send-keys", key)
                time.sleep(0.2)
        return titles


@contextmanager
def launch_app(directory):
    program = [sys.executable, "-c", "import turnkeep.cli; turnkeep.cli.main()"]
    command = shlex.join([*program, "--model", "openai-chat:m"])
    with tempfile.TemporaryDirectory() as socket_directory:
        terminal = Terminal(f"{socket_directory}/socket")
        terminal.run_tmux("-u", "new", "-d", "-x", "100", "-y", "40", "-c", directory, command)
        try:
            terminal.wait_for_text("/help")
            time.sleep(1)
            yield terminal
        finally:
            terminal.run_tmux("kill-server")


def build_replies(old, new):
    """Return the replies of a model that edits three files, tests them and commits."""
    edit = {"old_string": f"= {old}", "new_string": f"= {new}"}
    test = f"import a, b, c; assert a.value == b.value == c.value == {new}"
    message = f"\"$(cat <<'EOF'\nSet the value to {new}\n\nSee https://example.com/1\nEOF\n)\""
    return [
        *(make_tool_call_reply("edit_file", path=name, **edit) for name in FILE_NAMES),
        make_tool_call_reply("shell", command=f"python3 -B -c '{test}' && git status -s"),
        make_tool_call_reply("shell", command="git add a.py b.py c.py", unsandboxed=True),
        make_tool_call_reply("shell", command=f"git commit -m {message}", unsandboxed=True),
        make_text_reply(f"Committed {new}."),
    ]


@pytest.mark.parametrize("location", ["project/package", "linked/package", "linked"])
def test_fixing_testing_and_committing_takes_two_prompts_and_then_none(
    project, serve, monkeypatch, location
):
    install_system_program("tmux")
    install_system_program("bwrap", "bubblewrap")
    (project / "package").mkdir()
    for name in FILE_NAMES:
        for directory in (project, project / "package"):
            (directory / name).write_text("value = 0\n")
    setup = (
        "git init -q && git config user.name A && git config user.email a@example.com && "
        "git add . && git commit -qm First && git worktree add -q ../linked"
    )
    subprocess.run(setup, shell=True, cwd=project, check=True)
    server = serve(*build_replies(0, 1), *build_replies(1, 2))
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    directory = project.parent / location

    with launch_app(directory) as terminal:
        terminal.send_message("Fix the three files")
        assert terminal.answer_dialogs("s", "Committed 1.") == ["edit_file?", "shell?"]
    with launch_app(directory) as terminal:
        terminal.run_tmux("send-keys", "Up")
        terminal.wait_for_text("Fix the three files")
        terminal.run_tmux("send-keys", "Enter")
        assert terminal.answer_dialogs("s", "Committed 2.") == []
        terminal.send_message("/diff")
        assert "untainted" in terminal.wait_for_text("c.py: modified")
        terminal.run_tmux("send-keys", "BTab")
        terminal.wait_for_text("accept-edits mode")

    last_request = str(server.requests[-1])
    assert " M a.py\\n M b.py\\n M c.py" in last_request and " D " not in last_request
    log = subprocess.check_output(["git", "log", "--format=%s"], cwd=directory, text=True)
    assert log == "Set the value to 2\nSet the value to 1\nFirst\n"
