"""The restrictions on an agent, combined with those of the agents that it acts for."""

from collections.abc import Callable

from msgspec import Struct

from turnkeep._internal import secret_registry
from turnkeep._internal.callbacks import ExitGuard
from turnkeep.gate.grant_cache import GrantCheck
from turnkeep.gate.hooks import Hook
from turnkeep.gate.rules import Rules
from turnkeep.policy.limits import Budget

WITHHELD_TEXT = "[Withheld: it could not be checked.]"
"""Replaces text whose redactor or `after_tool` hook failed."""


class Policy(Struct, frozen=True):
    """The restrictions of one or more agents.

    Attributes:
        capabilities: What calls may do without approval while the conversation is not tainted.
        rules: The rule sets, all of which apply.
        hooks: The hooks, in the order in which they run.
        redactors: The `redact` functions, in the order in which they run.
        grant_checks: The `trusts_grant` predicates, all of which a grant must pass.
        budgets: The budgets that usage is charged to.
        approval_ttl: The seconds after which an undecided approval is denied, or None.
        allow_self_approval: Whether the requester of a turn may approve its calls.
    """

    capabilities: frozenset[str]
    rules: tuple[Rules, ...]
    hooks: tuple[Hook, ...]
    redactors: tuple[Callable[[str], str], ...]
    grant_checks: tuple[GrantCheck, ...]
    budgets: tuple[Budget, ...]
    approval_ttl: float | None
    allow_self_approval: bool = True

    def __and__(self, inner: Policy) -> Policy:
        """Return a policy that enforces both. The hooks and redactors of `inner` run first."""
        ttls = [ttl for ttl in (self.approval_ttl, inner.approval_ttl) if ttl is not None]
        return Policy(
            capabilities=self.capabilities & inner.capabilities,
            rules=_concatenate_unique(self.rules, inner.rules),
            hooks=_concatenate_unique(inner.hooks, self.hooks),
            redactors=_concatenate_unique(inner.redactors, self.redactors),
            grant_checks=_concatenate_unique(self.grant_checks, inner.grant_checks),
            budgets=_concatenate_unique(self.budgets, inner.budgets),
            approval_ttl=min(ttls, default=None),
            allow_self_approval=self.allow_self_approval and inner.allow_self_approval,
        )

    def redact_text(self, text: str) -> str:
        """Return `text` with all redactors applied, or `WITHHELD_TEXT` if one of them fails."""
        try:
            for redact in self.redactors:
                with ExitGuard():
                    text = redact(text)
            return (
                secret_registry.redact_registered_secrets(text)
                if isinstance(text, str)
                else WITHHELD_TEXT
            )
        except Exception:
            return WITHHELD_TEXT


def _concatenate_unique[T](first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    """Return the items of `first` that are not in `second`, followed by `second`."""
    return (*(item for item in first if item not in second), *second)
