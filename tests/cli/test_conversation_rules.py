from contextlib import closing

from support.model_server import make_text_reply, make_tool_call_reply

from turnkeep.terminal import Session


def test_run_keeps_the_rules_that_a_dialog_added_to_the_conversation(cli, serve, monkeypatch):
    writes = [make_tool_call_reply("write_file", path=name, content="") for name in "ab"]
    server = serve(
        make_text_reply("One."),
        make_text_reply("Two."),
        writes[0],
        make_text_reply("Three."),
        writes[1],
    )
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    assert cli("run", "Go", "--id", "chat", "--model", "openai-chat:m").code == 0
    with closing(Session(conversation_id="chat")) as session:
        session.add_allow_rules(["Edit"], save_to_project=False)
        session.submit_message("Go")
        session.read_history()
    assert cli("run", "Go", "--id", "chat").code == 0 and (cli.directory / "a").exists()
    assert cli("fork", "chat", "--id", "copy").code == 0
    assert cli("run", "Go", "--id", "copy").code == 3
