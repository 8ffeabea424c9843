"""Everything that the dashboard can change. `Site` checks the request before it gets here.

An action first makes a plan, which names exactly what it will touch. One that destroys something
shows the plan as a question, and carries it out only once it is confirmed.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import msgspec
from msgspec import Struct

from babelqueue.admin import browsing, failures, jobs, schedules
from babelqueue.admin.overview import queues_with_dead_letters
from babelqueue.admin.progress import OnProgress
from babelqueue.admin.queues import known_queues
from babelqueue.admin.reading import split_ref
from babelqueue.admin.text import clipped, plural
from babelqueue.app import BabelQueue
from babelqueue.envelope.summary import summarize
from babelqueue.exceptions import BabelQueueError, MessageNotFoundError
from babelqueue.web.context import Context
from babelqueue.web.formatting import visible
from babelqueue.web.operations import Operation, new_operation_id
from babelqueue.web.pages.failures import selection_in

audit_log = logging.getLogger("babelqueue.web.audit")

MAX_PLANNED = 1_000_000
"""A count ends with the step that passes this many dead letters."""
MAX_LOGGED_IDS = 1_000
_WAIT_FOR_END = 1.5


class Plan(Struct, kw_only=True):
    title: str
    """What would be done, as a command: "Delete 3 messages"."""
    facts: list[tuple[str, str]] = []
    total: int = 1
    queue: str = ""
    name: str = ""
    subscriber: str = ""
    refs: list[str] = []
    counts: list[failures.Count] = []
    changed_ids: list[str] = []
    """Filled in as it is carried out, up to `MAX_LOGGED_IDS`."""

    def note_changed(self, bodies: Sequence[bytes]) -> None:
        room = MAX_LOGGED_IDS - len(self.changed_ids)
        self.changed_ids += [clipped(summarize(body).id, 100) for body in bodies[:room]]


@dataclass(frozen=True)
class Action:
    plan: Callable[[Context, OnProgress], Plan]
    run: Callable[[Context, Plan, OnProgress], str]
    """Returns what happened."""
    warning: str = ""
    """What follows from it. An action that has one asks first."""


def begin(context: Context, name: str, back: str) -> Operation:
    """Plans the action, and runs it unless it asks first. It may go on after this returns."""
    action, operations = ACTIONS[name], context.operations
    operation = Operation(
        id=new_operation_id(),
        action=name,
        user=visible(context.access.user),
        back=back,
        title="Counting" if action.warning else "Working",
        state="counting" if action.warning else "running",
    )

    def work() -> None:
        plan = action.plan(context, partial(operations.advance, operation))
        operation.title, operation.facts = plan.title, plan.facts
        operation.done, operation.total = 0, plan.total
        if not plan.total:
            operation.message, operation.state = "No message matches any more.", "done"
        elif action.warning:
            operation.message = action.warning
            operations.ask(operation, msgspec.msgpack.encode(plan))
        else:
            _carry_out(context, operation, plan)

    operations.start(operation, work).wait(_WAIT_FOR_END)
    return operation


def confirm(context: Context, id: str) -> Operation | None:
    """None if it has been confirmed before, or has expired."""
    operations = context.operations
    # If the store answers too late, the plan is gone and nothing is changed.
    taken = context.cache.read(("confirm", new_operation_id()), lambda: operations.take_plan(id))
    if not (found := taken.value(patience=10)):
        return None
    operation, plan = found[0], msgspec.msgpack.decode(found[1], type=Plan)
    operation.user, operation.message = visible(context.access.user), ""
    operations.start(operation, lambda: _carry_out(context, operation, plan)).wait(_WAIT_FOR_END)
    return operation


def audit(user: str, action: str, what: str) -> None:
    """As a warning, so that it is logged even where logging has not been set up."""
    audit_log.warning("%r %s", user, what, extra={"user": user, "action": action})


def _carry_out(context: Context, operation: Operation, plan: Plan) -> None:
    log = partial(audit, operation.user, operation.action)
    what = f"{plan.title!r}" + "".join(f", {name.lower()} {it!r}" for name, it in plan.facts)
    log(f"started {what}")
    try:
        on_progress = partial(context.operations.advance, operation)
        message = visible(ACTIONS[operation.action].run(context, plan, on_progress))
    except Exception as error:
        log(f"failed {what} with {type(error).__name__}, after {operation.done:,}{_ids_of(plan)}")
        raise
    finally:
        context.cache.clear()
    log(f"finished {plan.title!r}: {message!r}{_ids_of(plan)}")
    operation.message, operation.state = message, "done"


def _ids_of(plan: Plan) -> str:
    which = (
        f"the first {MAX_LOGGED_IDS:,} ids" if len(plan.changed_ids) == MAX_LOGGED_IDS else "ids"
    )
    return f"; {which} {plan.changed_ids!r}" if plan.changed_ids else ""


def _app_for(context: Context, queue: str) -> BabelQueue:
    """Read afresh, since an action has no page that could wait for the cache."""
    return context.app_for(known_queues(context.app, [queue])[0])


def _facts(**facts: str | None) -> list[tuple[str, str]]:
    labels = {name: "URN" if name == "urn" else name.capitalize() for name in facts}
    return [(labels[name], clipped(visible(it), 300)) for name, it in facts.items() if it]


def _queue_in(context: Context) -> str:
    return context.check_queue(context.request.fields.require("queue"))


def _plan_queue(verb: str, context: Context, _: OnProgress) -> Plan:
    queue = _queue_in(context)
    return Plan(title=f"{verb} a queue", facts=_facts(queue=queue), queue=queue)


def _pause(context: Context, plan: Plan, _: OnProgress) -> str:
    context.app.pause(plan.queue)
    return f"Paused {clipped(plan.queue, 80)}. Jobs that are running will finish."


def _resume(context: Context, plan: Plan, _: OnProgress) -> str:
    context.app.resume(plan.queue)
    return f"Resumed {clipped(plan.queue, 80)}."


def _plan_chosen(title: str, context: Context, _: OnProgress) -> Plan:
    queue, refs = _queue_in(context), list(dict.fromkeys(context.request.fields.all("ref")))
    if not refs:
        raise BabelQueueError("no message was selected")
    if any(split_ref(ref)[0] for ref in refs):
        raise BabelQueueError("one of the chosen messages is a dead letter")
    title = title.format(plural(len(refs), "message"))
    return Plan(title=title, facts=_facts(queue=queue), total=len(refs), queue=queue, refs=refs)


def _for_each(
    act: Callable[[BabelQueue, str, str], None],
    outcome: str,
    context: Context,
    plan: Plan,
    on_progress: OnProgress,
) -> str:
    gone = 0
    for ref in plan.refs:
        try:
            message = browsing.get(context.app, plan.queue, ref)
            act(context.app, plan.queue, ref)
            plan.note_changed([message.body])
        except MessageNotFoundError:
            gone += 1
        on_progress(1)
    return outcome.format(plural(plan.total - gone, "message")) + _gone(gone)


def _gone(count: int) -> str:
    return f" {count:,} had already moved on." if count else ""


def _plan_dead_letters(verb: str, context: Context, on_progress: OnProgress) -> Plan:
    app, fields = context.app, context.request.fields
    counts: list[failures.Count] = []
    if fields.get("all"):
        named = [_queue_in(context)] if fields.get("queue") else context.queues
        for queue in queues_with_dead_letters(app, named):
            room = MAX_PLANNED - sum(each.total for each in counts)
            if room > 0:
                selection, its_app = selection_in(context, fields), _app_for(context, queue)
                counts.append(failures.count_up_to(its_app, queue, selection, room, on_progress))
    elif refs := fields.all("ref"):
        queue = _queue_in(context)
        counts.append(failures.count_chosen(_app_for(context, queue), queue, refs))
    else:
        raise BabelQueueError("no message was selected")
    is_partial = not all(each.is_complete for each in counts)
    counts = [each for each in counts if each.total]
    total = sum(each.total for each in counts)
    names = context.shared_dead_letter_queues(tuple(each.queue for each in counts))
    shared = ", ".join(names[each.queue] for each in counts if each.queue in names)
    which = "queue shown here" if context.queues else "queue"
    facts = _facts(
        queue=", ".join(f"{each.queue} ({each.total:,})" for each in counts),
        shared=shared and f"{shared}, so these may have failed on any {which} that uses it",
        urn=fields.get("urn"),
        reason=fields.get("reason"),
        error=fields.get("error"),
        group=fields.get("group") and fields.get("cause", fields.get("group")),
        note="There may be more. Repeat this for the rest." if is_partial else None,
    )
    title = f"{verb} {plural(total, 'dead letter')}"
    return Plan(title=title, facts=facts, total=total, counts=counts)


def _redrive(context: Context, plan: Plan, on_progress: OnProgress) -> str:
    outcome = failures.Redriven()
    for count in plan.counts:
        app = _app_for(context, count.queue)
        result = failures.redrive(app, count, on_progress=on_progress, on_removed=plan.note_changed)
        outcome.moved.update(result.moved)
        outcome.left.update(result.left)
    moved = outcome.moved.total()
    left = "".join(f" {count:,} stayed: {why}." for why, count in outcome.left.items())
    gone = _gone(plan.total - moved - outcome.left.total())
    return f"Redrove {plural(moved, 'dead letter')}.{left}{gone}"


def _delete_dead_letters(context: Context, plan: Plan, on_progress: OnProgress) -> str:
    deleted = 0
    for count in plan.counts:
        app = _app_for(context, count.queue)
        deleted += failures.delete(
            app, count, on_progress=on_progress, on_removed=plan.note_changed
        )
    return f"Deleted {plural(deleted, 'dead letter')}.{_gone(plan.total - deleted)}"


def _plan_schedule(context: Context, _: OnProgress) -> Plan:
    queue, name = _queue_in(context), context.request.fields.require("name")
    facts = _facts(schedule=name, queue=queue)
    return Plan(title="Run a schedule now", facts=facts, queue=queue, name=name)


def _run_schedule(context: Context, plan: Plan, _: OnProgress) -> str:
    plan.changed_ids = [schedules.run_schedule(context.app, plan.name, plan.queue)]
    return f"Published a run of {clipped(plan.name, 80)}."


def _plan_job(context: Context, _: OnProgress) -> Plan:
    fields = context.request.fields
    status = jobs.undecrypted_status(context.app, fields.require("id"), fields.get("subscriber"))
    if status.state == "unknown" or not context.shows(status.queue):
        raise BabelQueueError("that job is not tracked, or its record has expired")
    facts = _facts(id=status.id, urn=status.urn, queue=status.queue)
    return Plan(
        title="Cancel 1 job", facts=facts, name=status.id, subscriber=fields.get("subscriber")
    )


def _cancel_job(context: Context, plan: Plan, _: OnProgress) -> str:
    if jobs.cancel_job(context.app, plan.name, plan.subscriber):
        return "Cancelled the job. If it was running, it has been asked to stop."
    return "The job had already ended."


def _plan_batch(context: Context, _: OnProgress) -> Plan:
    status = jobs.batch_status(context.app, context.request.fields.require("id"))
    if status.state == "unknown" or not context.shows_batch(status):
        raise BabelQueueError("there is no such batch, or it has expired")
    title = f"Cancel a batch with {plural(status.pending, 'unfinished job')}"
    return Plan(title=title, facts=_facts(id=status.id, then=status.then), name=status.id)


def _cancel_batch(context: Context, plan: Plan, _: OnProgress) -> str:
    is_cancelled = jobs.cancel_batch(context.app, plan.name)
    return "Cancelled the batch." if is_cancelled else "The batch had already ended."


ACTIONS = {
    "pause": Action(partial(_plan_queue, "Pause"), _pause),
    "resume": Action(partial(_plan_queue, "Resume"), _resume),
    "run-now": Action(
        partial(_plan_chosen, "Run {} now"),
        partial(_for_each, browsing.run_now, "Ended the delay of {}."),
    ),
    "run-schedule": Action(_plan_schedule, _run_schedule),
    "delete": Action(
        partial(_plan_chosen, "Delete {}"),
        partial(_for_each, browsing.delete, "Deleted {}."),
        "This cannot be undone. A handler that is already running is not stopped.",
    ),
    "redrive": Action(
        partial(_plan_dead_letters, "Redrive"),
        _redrive,
        "Each goes back to the queue where it failed, with no attempts used. Poison stays, and so "
        "does whatever fails after this count.",
    ),
    "delete-dead": Action(
        partial(_plan_dead_letters, "Delete"),
        _delete_dead_letters,
        "This cannot be undone. Whatever fails after this count stays.",
    ),
    "cancel-job": Action(
        _plan_job, _cancel_job, "If it is waiting it will not run. If it runs, it is asked to stop."
    ),
    "cancel-batch": Action(
        _plan_batch, _cancel_batch, "Waiting jobs are skipped, and running ones are asked to stop."
    ),
}
