"""`turnkeep doctor`."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import asdict, replace

from turnkeep._internal.secret_registry import redact_registered_secrets
from turnkeep._internal.terminal_text import escape_to_single_line
from turnkeep._internal.validation import validate_number
from turnkeep.assistant import Project, models
from turnkeep.cli.logs import log_to_console
from turnkeep.cli.model_checks import CheckResult, ModelChecker, describe_model_error
from turnkeep.cli.options import JsonOption, ModelOption
from turnkeep.cli.output import ExitCode, print_json, print_stderr, print_stdout
from turnkeep.errors import ModelError
from turnkeep.messages import Usage
from turnkeep.models.model import Model


def check_model(
    *, model: ModelOption = None, timeout: float = 120, json: JsonOption = False
) -> ExitCode:
    """Check a model with a few live calls: text, tools, typed output, an image and caching.

    The calls use about 12,000 input tokens. The exit status is 1 if any check fails.

    Args:
        timeout: The timeout of each check, in seconds.
    """
    validate_number("--timeout", timeout, exclusive=True)
    with log_to_console():
        project = Project()
        for notice in project.notices:
            print_stderr(notice)
        if not (name := model or models.get_default_model(project.config)):
            raise models.build_missing_model_error()
        provider = models.build_model(name, project.config)
        provider.check()
        results, usage = asyncio.run(_run_checks(provider, timeout, prints_results=not json))
    if json:
        checks = [{"name": name} | asdict(result) for name, result in results.items()]
        print_json({"model": provider.name, "checks": checks, "usage": usage})
    elif usage:
        cost = "" if usage.cost is None else f", which cost ${usage.cost:.4f}"
        print_stdout(f"\nThe checks of {provider.name} used {usage.total_tokens:,} tokens{cost}.")
    has_failure = any(result.status == "failed" for result in results.values())
    return ExitCode.FAILED if has_failure else ExitCode.OK


async def _run_checks(
    model: Model, timeout: float, *, prints_results: bool
) -> tuple[dict[str, CheckResult], Usage | None]:
    """Return each check's result by name, and their usage. Nothing follows a failed first check."""
    checker = ModelChecker(model)
    results: dict[str, CheckResult] = {}
    async with model:
        for name, check in checker.list_checks().items():
            if results and results["text"].status == "failed":
                result = CheckResult("skipped", "The text check failed.")
            else:
                result = await _run_check(check, timeout)
            results[name] = replace(result, detail=redact_registered_secrets(result.detail))
            if prints_results:
                print_stdout(_format_result(name, results[name]))
    return results, checker.usage


async def _run_check(check: Callable[[], Awaitable[CheckResult]], timeout: float) -> CheckResult:
    try:
        async with asyncio.timeout(timeout):
            return await check()
    except TimeoutError:
        error = ModelError(f"It did not finish within {timeout:g} seconds.", "timeout")
        return describe_model_error(error)
    except ModelError as error:
        return describe_model_error(error)


def _format_result(name: str, result: CheckResult) -> str:
    label = f"{name:<17}{result.status.replace('_', ' '):<16}"
    remedy = f"\n{' ' * len(label)}{result.remedy}" if result.remedy else ""
    return f"{label}{escape_to_single_line(result.detail)}{remedy}"
