"""Dialogs that ask the user to decide a paused turn's questions."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, assert_never

from rich.console import Group, RenderableType
from rich.text import Text
from textual.screen import Screen

from turnkeep.assistant import current_user
from turnkeep.assistant.rule_suggestions import describe_rules, list_hook_names
from turnkeep.decisions import Decision, PendingApproval, Question, UnknownOutcome
from turnkeep.driver import printable
from turnkeep.terminal import calls, palette
from turnkeep.terminal.dialogs import Choice, ChoiceDialog, TextInputDialog
from turnkeep.terminal.rendering import render_diff_rows, render_plain_text

type ShowDialog = Callable[[Screen[Any]], Awaitable[Any]]

_MAX_STYLED_DIFF_LINES = 1_000  # A longer diff is rendered as plain text, which is much faster.


class RuleOffer(NamedTuple):
    """The allow `rules` that cover a call. With `can_save`, the project's settings are trusted."""

    rules: tuple[str, ...]
    can_save: bool


class NewRules(NamedTuple):
    """The answer that allows a call by adding `rules`, to the project or to the conversation."""

    rules: tuple[str, ...]
    save_to_project: bool


async def prompt_for_decision(
    show_dialog: ShowDialog,
    question: PendingApproval | UnknownOutcome,
    diff: str,
    title_suffix: str = "",
    offer: RuleOffer | None = None,
) -> Decision | NewRules | None:
    """Return the user's decision on `question`, or None if the user cancels the turn.

    Args:
        show_dialog: Displays a modal screen and returns its result.
        question: The question to decide.
        diff: The change that the call would make, or an empty string.
        title_suffix: Appended to the dialog's title.
        offer: The rules that the user may add instead of approving only this call.
    """
    reason = question.reason
    match question:
        case PendingApproval():
            if question.approval_count > 1:
                reason += f"\nIt has {current_user.format_votes(question)}."
            # A value may contain a line break, which must not look like another line of these.
            origins = (" ".join(line.split()) for line in current_user.format_provenance(question))
            reason = "\n".join([reason, *origins])
            if hook_names := list_hook_names(offer.rules if offer else ()):
                reason += (
                    f"\nAllowing the git hooks ({', '.join(hook_names)}) lets them run "
                    "the model's edits outside the sandbox."
                )
            title = f"Allow {question.tool}?{title_suffix}"
            choices = _build_approval_choices(question, offer)
        case UnknownOutcome():
            title = f"Did this {question.tool} call take effect?{title_suffix}"
            choices = _build_outcome_choices(question)
        case _:
            assert_never(question)
    body = Group(
        render_plain_text(reason, palette.WARNING, exact=True),
        *_render_call_details(question, diff),
    )
    while selection := await show_dialog(ChoiceDialog(title, body, choices, "cancels the turn")):
        decision: Decision | NewRules | None = (
            await show_dialog(selection()) if callable(selection) else selection
        )
        if decision:
            return decision
    return None


def _render_call_details(question: Question, diff: str) -> list[RenderableType]:
    """Render the call's `diff` or its arguments in full, with invisible characters escaped."""
    args = dict(question.args)
    rows: list[RenderableType] = []
    if primary_name := calls.get_primary_argument_name(question.tool, args):
        subject = args.pop(primary_name)
        if not (diff and subject in question.reason):
            rows.append(render_plain_text(subject, "bold", exact=True))
    if diff.count("\n") > _MAX_STYLED_DIFF_LINES:
        return [*rows, render_plain_text(diff, exact=True)]
    if diff:
        return [*rows, *render_diff_rows(diff, exact=True)]
    for name, value in args.items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        label = render_plain_text(f"{name}: ", palette.MUTED, exact=True)
        rows.append(Text.assemble(label, render_plain_text(text, exact=True), overflow="fold"))
    return rows


def _build_approval_choices(
    question: PendingApproval, offer: RuleOffer | None
) -> list[Choice[Any]]:
    """Return the menu for an approval. Each value is an answer or a dialog factory."""
    approval_label = "Add your approval" if question.approval_count > 1 else "Allow once"
    choices: list[Choice[Any]] = [
        Choice("y", approval_label, question.approve(by=current_user.get_user_name()))
    ]
    for scope in current_user.get_remember_scopes(question):
        key, qualifier = ("a", f"any {question.tool}") if scope == "tool" else ("c", "this exact")
        label = f"Allow {qualifier} call for the rest of this conversation"
        choices.append(
            Choice(key, label, question.approve(remember=scope, by=current_user.get_user_name()))
        )
    for number, source in enumerate(current_user.get_vouchable_sources(question), 1):
        vouch = question.approve(vouch_for=source, by=current_user.get_user_name())
        choices.append(
            Choice(str(number), f"Allow, and vouch for {' '.join(source.split())}", vouch)
        )
    if offer:
        label = f"Allow {describe_rules(offer.rules)}"
        choices.append(
            Choice("p", f"{label} for the rest of this conversation", NewRules(offer.rules, False))
        )
        if offer.can_save:
            choices.append(
                Choice("s", f"{label} in this project (saved)", NewRules(offer.rules, True))
            )

    def create_denial_dialog() -> TextInputDialog[Decision]:
        title = "Tell the model why, or what to do instead (optional)"
        return TextInputDialog(
            title, lambda reason: question.deny(reason.strip(), by=current_user.get_user_name())
        )

    return [
        *choices,
        Choice("e", "Edit it, then allow", lambda: _create_argument_editor(question)),
        Choice("n", "Deny, with a reason", create_denial_dialog),
    ]


def _create_argument_editor(question: PendingApproval) -> TextInputDialog[Decision]:
    """Return a dialog that edits the call's main text, or all arguments as JSON, and approves."""
    name = calls.get_editable_argument_name(question.tool, question.args)

    def approve_with_text(text: str) -> Decision:
        return question.approve(question.args | {str(name): text}, by=current_user.get_user_name())

    def approve_with_json(text: str) -> Decision:
        try:
            args = json.loads(text, strict=False)
        except ValueError as error:
            raise ValueError(f"The arguments are not valid JSON: {error}.") from None
        if not isinstance(args, dict):
            raise ValueError("The arguments must be a JSON object, in braces.")
        return question.approve(args, by=current_user.get_user_name())

    if name and _is_editable(question.args[name]):
        return TextInputDialog(f"Edit {name}", approve_with_text, question.args[name])
    text = json.dumps(question.args, indent=2, ensure_ascii=False)
    text = text if _is_editable(text) else json.dumps(question.args, indent=2)
    return TextInputDialog(f"Edit the arguments of {question.tool}", approve_with_json, text)


def _is_editable(text: str) -> bool:
    """Return whether `text` has no control or invisible character that an editor would hide."""
    return printable(text, exact=True) == text


def _build_outcome_choices(question: UnknownOutcome) -> list[Choice[Any]]:
    """Return the menu for an unknown outcome. Each value is a decision or a dialog factory."""

    def settle_with_result(text: str) -> Decision:
        if not text.strip():
            raise ValueError(
                "The result must not be empty: the model reads it as the call's result."
            )
        return question.settle(text, by=current_user.get_user_name())

    def create_result_dialog() -> TextInputDialog[Decision]:
        return TextInputDialog("What was the outcome of the call?", settle_with_result)

    return [
        Choice("s", "Settle it: enter the outcome, and do not run it again", create_result_dialog),
        Choice("r", "Retry: run it again", question.retry(by=current_user.get_user_name())),
    ]
