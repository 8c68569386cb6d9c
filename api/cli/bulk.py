"""Gives `retry`, `cancel`, `answer`, `signal` and `erase` a filter, in place of one thread's id."""

import inspect
import re
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from foldline.cli.filters import Chosen, declare_parameters, with_filter_options
from foldline.cli.opening import open_log
from foldline.cli.output import Code, note, print_json, progress_bar, quantity, say, status, table
from foldline.kernel.errors import InvalidArgument, LogUnavailable

if TYPE_CHECKING:
    from foldline.bulk import BulkPlan, BulkReport, Selection
    from foldline.kernel.model import Interrupted

Options = dict[str, Any]

_USAGE = {"retry": "", "cancel": "", "erase": "", "answer": "NAME VALUE", "signal": "NAME [VALUE]"}
_ONLY_FOR_ONE = ("request", "with_others", "create")


def _added_options(
    *,
    chosen: Chosen,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="With a filter: only show the plan.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="With a filter: do not ask.")] = False,
) -> None:
    """Only its parameters are used."""


def with_filter(name: str, command: Callable[..., None]) -> Callable[..., None]:
    own = inspect.signature(command).parameters.values()
    arguments = [each for each in own if isinstance(get_args(each.annotation)[1], typer.models.ArgumentInfo)]

    @wraps(command)
    def either(*, chosen: Chosen, dry_run: bool, yes: bool, **options: Any) -> None:
        if chosen:
            words = [word for each in arguments if (word := options.pop(each.name)) is not None]
            return _run(name, chosen, words, options, dry_run, yes)
        if dry_run:
            raise InvalidArgument("--dry-run needs a filter, such as --status or --where")
        for each in arguments:
            if each.default is each.empty and options[each.name] is None:
                metavar = get_args(each.annotation)[1].metavar
                other = ", or a filter such as --status or --where" if each is arguments[0] else ""
                raise InvalidArgument(f"Missing argument {metavar}{other}. See: foldline {name} --help")
        return command(**options)

    optional = [each.replace(default=None) if each in arguments else each for each in own]
    declare_parameters(either, [*optional, *inspect.signature(_added_options).parameters.values()])
    either.__doc__ = (
        f"{inspect.getdoc(command)}\n\nWith a filter in place of THREAD, it acts on all that match."
    )
    return with_filter_options(either)


def _run(name: str, chosen: Chosen, words: list[str], options: Options, dry_run: bool, yes: bool) -> None:
    usage, json = _USAGE[name].split(), options["json"]
    for word in words[:1] if options.get("text") else words:  # unknown options are let through, for -5
        if re.match("--?[A-Za-z]", word):
            raise InvalidArgument(f"there is no option {word}; if that is the value, add --text")
    if not sum("[" not in part for part in usage) <= len(words) <= len(usage):
        raise InvalidArgument(
            f"a filter stands in place of THREAD: foldline {' '.join([name, 'FILTER', *usage])}"
        )
    for option in filter(options.get, _ONLY_FOR_ONE):
        raise InvalidArgument(f"--{option.replace('_', '-')} does not go with a filter")
    if json and not (dry_run or yes):
        raise InvalidArgument("--json cannot ask: add --dry-run to see the plan, or --yes to apply it")
    with open_log(options["url"], long_running=True) as log:
        with progress_bar() as progress:
            plan = _plan(name, log.select(**chosen, progress=progress), words, options)
        if not json:
            _print_plan(plan)
        if dry_run:
            if json:
                print_json({"targets": plan.targets, "refused": plan.refused, "unaffected": plan.unaffected})
            return
        if plan.targets and not yes:
            typer.confirm(f"{name.capitalize()} {_amount(plan)}?", abort=True, err=True)
        try:
            with progress_bar() as progress:
                report = plan.apply(progress=progress)
        except (KeyboardInterrupt, LogUnavailable):
            note("Stopped part of the way. Run the same command again for the rest.")
            raise
    _print_report(report, plan, json)


def _plan(name: str, selection: "Selection", words: list[str], options: Options) -> "BulkPlan":
    from foldline.bulk._actions import Answer
    from foldline.cli.values import answer_of, text_of, value_of
    from foldline.kernel.values import digest

    actor, comment = options["actor"], options.get("comment")
    match name, *words:
        case ("retry",):
            return selection.plan_retry(actor, comment)
        case ("cancel",):
            return selection.plan_cancel(actor, comment, compensate=not options["keep"])
        case ("erase",):
            return selection.plan_erase(actor, comment, force=options["force"])
        case ("signal", signal, *given):
            value = None if not given else given[0] if options["text"] else value_of(text_of(given[0]))
            return selection.plan_signal(signal, value, id=options["id"], actor=actor)
    read: dict[str, Any] = {}  # so that a file is not read again between the plan and the change

    def value_for(asked: "Interrupted") -> Any:
        if (kind := digest([asked.choices, asked.schema])) not in read:
            read[kind] = words[1] if options["text"] else answer_of(words[1], asked)
        return read[kind]

    return selection.plan(
        Answer(*selection.subject, words[0], value_for, actor, comment, options["roles"] or ())
    )


def _amount(plan: "BulkPlan") -> str:
    threads = sum(1 + len(target.children) for target in plan.targets if target.kind == "thread")
    schedules = sum(target.kind == "schedule" for target in plan.targets)
    return quantity(threads, "thread") + (f" and {quantity(schedules, 'schedule')}" if schedules else "")


def _print_plan(plan: "BulkPlan") -> None:
    rows = ((target.id, status(target.status), target.graph, target.change) for target in plan.targets)
    table(("thread", "status", "graph", "change"), rows)
    for refusal in plan.refused:
        say(f"refused {refusal.id}: {refusal.reason}")
    say(f"{_amount(plan)} to change, {len(plan.refused):,} refused, {plan.unaffected:,} with nothing to do")


def _print_report(report: "BulkReport", plan: "BulkPlan", json: bool) -> None:
    if json:
        print_json(report)
    elif plan.targets:
        for what, outcomes in {
            "skipped": report.skipped,
            "failed": report.failed[len(plan.refused) :],
        }.items():
            for outcome in outcomes:
                say(f"{what} {outcome.id}: {outcome.reason}")
        for holder in report.copies:
            say(f"thread {holder} keeps its copy of an erased effect's result until it is erased too")
        say(
            f"changed {len(report.changed):,}, skipped {len(report.skipped):,}, failed {len(report.failed):,}"
        )
    if report.failed:
        raise typer.Exit(Code.REFUSED)
