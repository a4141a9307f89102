"""Detection of shell commands whose output may come from the network, and is thus untrusted."""

from turnkeep.workspace.git_commands import CHECKED_SUBCOMMANDS, split_git_command
from turnkeep.workspace.syntax import Command, parse_script

_NETWORK_CLIENTS = frozenset({
    "aria2c", "aws", "az", "curl", "dig", "ftp", "gcloud", "gh", "glab", "gsutil", "host", "http",
    "https", "kubectl", "links", "lynx", "mysql", "nc", "ncat", "nslookup", "psql", "redis-cli",
    "rsync", "scp", "sftp", "socat", "ssh", "telnet", "w3m", "wget", "whois", "xh",
})  # fmt: skip
_GIT_NETWORK_SUBCOMMANDS = frozenset({"clone", "fetch", "ls-remote", "pull", "push", "submodule"})
_LOCAL_GIT_SUBCOMMANDS = CHECKED_SUBCOMMANDS | {
    "cherry-pick", "merge", "mv", "notes", "reset", "restore", "revert", "rm", "stash",
}  # fmt: skip
_LOCAL_PROGRAMS = frozenset({"cat", "cd", "echo", "head", "ls", "printf", "tail", "true", "wc"})


def may_access_network(source: str, *, bypasses_sandbox: bool) -> bool:
    """Return whether the unsandboxed command `source` may access the network.

    `bypasses_sandbox` means that a sandbox is available but the call opted out of it. Except for
    git, the usual reason for that is network access, so any other program then counts.
    """
    script = parse_script(source)
    redirects = script.reads + script.writes
    if script.unanalyzable or any(
        (word.value or "").startswith(("/dev/tcp/", "/dev/udp/")) for word in redirects
    ):
        return True
    commands = [command for command in script.commands if not _is_local(command)]
    if commands and ("://" in source or any(map(is_network_client, commands))):
        return True
    return bypasses_sandbox and any(command.program != "git" for command in commands)


def _is_local(command: Command) -> bool:
    """Return whether `command` treats a URL in its arguments, such as in a message, as text."""
    subcommand, _ = split_git_command(command)
    return command.program in _LOCAL_PROGRAMS or subcommand in _LOCAL_GIT_SUBCOMMANDS


def is_network_client(command: Command) -> bool:
    """Return whether `command` runs a known network client or a remote git operation."""
    if command.program == "git" and not _is_local(command):
        return any(word.value in _GIT_NETWORK_SUBCOMMANDS for word in command.words)
    return command.program in _NETWORK_CLIENTS
