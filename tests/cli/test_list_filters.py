"""The filters of `turnkeep list`."""


def test_list_filters_and_sorts(cli):
    def list_ids(*options):
        return [summary["id"] for summary in cli("list", "--json", *options).json]

    refund_prompt = '[["refund", {"order": "A1", "cents": 5}]]'
    cli("run", "--agent", "shop", "--id", "first", "--key", "k1", "Über 100%")
    cli("run", "--agent", "shop", "--id", "second", refund_prompt)
    assert list_ids("--search", "üBER 100%") == list_ids("--key", "k1") == ["first"]
    assert list_ids("--tool", "refund", "--wait", "approval", "--wait", "timer") == ["second"]
    assert list_ids("--sort", "oldest", "--updated-since", "1h") == ["first", "second"]
    assert list_ids("--created-before", "2020-01-01") == list_ids("--agent-name", "other") == []
    assert "No conversation matches" in cli("list", "--search", "absent").err
    result = cli("list", "--created-since", "last week")
    assert (result.code, "--created-since must be a date" in result.err) == (2, True)
