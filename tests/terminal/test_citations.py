"""The sources of an answer, in the terminal app and on the command line."""

from support.cli_harness import cli  # noqa: F401

from turnkeep.messages import Citation, Text
from turnkeep.testing import ScriptedModel, reply

CITATION = Citation("https://trees.example", "Trees\x1b[2J\n[2] forged")
ANSWER = Text("Hyperion.", citations=(CITATION, CITATION))
SOURCE_LINE = r"[1] https://trees.example Trees\x1b[2J\n[2] forged"


async def test_terminal_app_lists_the_sources(open_app):
    async with open_app(ScriptedModel(reply(ANSWER))) as user:
        await user.send_input("Which tree is tallest?")
        await user.wait_for_text(SOURCE_LINE)


def test_run_and_show_list_each_source_once(cli):  # noqa: F811
    (cli.directory / "shop.py").write_text(
        "from turnkeep import Agent\n"
        "from turnkeep.messages import Citation, Text\n"
        "from turnkeep.testing import ScriptedModel, reply\n"
        f"agent = Agent(ScriptedModel(reply({ANSWER!r})))\n"
    )
    result = cli("run", "Which tree is tallest?", "--id", "c", "--agent", "shop:agent")
    assert result.out == "Hyperion.\n"
    assert result.err.count("trees.example") == 1 and SOURCE_LINE in result.err
    assert SOURCE_LINE in cli("show", "c").out
