"""A loopback server that refuses what a provider is documented to refuse."""

import re

from support.model_server import ModelServer, make_error_reply
from support.protocols import make_protocol_reply
from support.provider_rules import RULES_BY_PREFIX
from turnkeep import Model, Price


class ProviderStandIn(ModelServer):
    """Responds with status 400 to a request that violates a rule in `RULES_BY_PREFIX[prefix]`.

    Any other request gets the next of `replies`, of which the last is repeated. The default is the
    text "Done.". Send one request at a time.

    Attributes:
        refusals: The message of each refusal so far, after the model's name.
    """

    def __init__(self, prefix, *replies):
        super().__init__(self._respond)
        self.prefix = prefix
        self.refusals = []
        self._scripted_replies = list(replies) or [make_protocol_reply(prefix, ["Done."])]

    def make_model(self, name, **options):
        """Return a `Model` that calls this server. Its price avoids loading the price catalog."""
        options = {"base_url": self.url, "api_key": "k", "price": Price(1, 1)} | options
        return Model(f"{self.prefix}:{name}", **options)

    def _respond(self, body):
        model = body.get("model") or re.search(r"/models/([^:]+):", self.paths[-1])[1]
        for rule in RULES_BY_PREFIX[self.prefix]:
            for message in rule(model, body):
                self.refusals.append(f"{model}: {message}")
                return make_error_reply(400, message, type="invalid_request_error")
        replies = self._scripted_replies
        reply = replies.pop(0) if len(replies) > 1 else replies[0]
        return reply(body) if callable(reply) else reply
