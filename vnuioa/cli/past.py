"""`history` and `report`, which read the daemon's recording."""

import socket
import time
from collections import Counter
from typing import Annotated

import msgspec
import typer

from vnuioa.cli.options import Config, Json, OptionalGuest, settings_anyhow, settings_from
from vnuioa.cli.output import number, print_json, print_table, say
from vnuioa.cli.times import format_moment, parse_moment
from vnuioa.errors import BadInput, Failure
from vnuioa.explain.gain import gain_of
from vnuioa.model.plan import HOLD_KINDS, Outcome
from vnuioa.model.usage import GuestUsage, Usage
from vnuioa.store.recording import Event, Recording
from vnuioa.text import duration, listed

Since = Annotated[str, typer.Option(metavar="TIME", help="Such as 14:30, '2026-03-01 14:30' or 2h, for that long ago.")]
Until = Annotated[str, typer.Option(metavar="TIME", help="In the same forms.")]


def _period(since: str, until: str) -> tuple[float, float]:
    now = time.time()
    start, end = parse_moment(since, now), parse_moment(until, now)
    if start >= end:
        raise BadInput(f"--since ({format_moment(start)}) is not before --until ({format_moment(end)})")
    return start, end


def history(
    context: typer.Context,
    guest: OptionalGuest = None,
    since: Since = "7d",
    until: Until = "now",
    config: Config = None,
    json: Json = False,
) -> None:
    """List each action with its reason and its measured result. The guest may have stopped since."""
    start, end = _period(since, until)
    events = Recording(settings_anyhow(context, config)[0]).events(start, end)
    events = [event for event in events if _concerns(event.outcome, guest)]
    if json:
        actions = (
            {"time": e.time, "by": e.by, **msgspec.structs.asdict(e.outcome), "before": e.before, "after": e.after}
            for e in events
        )
        print_json({"actions": list(actions)})
    elif not events:
        say(f"No action{'' if guest is None else f' on {guest}'} is recorded since {format_moment(start)}.")
    elif guest:
        _print_actions(events)
    else:
        # Holds come and go with every burst, and would bury the rest.
        _print_actions([e for e in events if not (e.outcome.ok and e.outcome.kind in HOLD_KINDS)])
        _print_holds([e for e in events if e.outcome.ok and e.outcome.kind == "hold"])


def _concerns(outcome: Outcome, guest: str | None) -> bool:
    return guest in (None, outcome.vm, outcome.uuid) or (outcome.kind in ("pause", "resume") and not outcome.uuid)


def _print_holds(holds: list[Event]) -> None:
    counts, latest = Counter(e.outcome.uuid for e in holds), {e.outcome.uuid: e for e in holds}
    if holds:
        print_table(
            "Held back from a drive; `vnuioa history GUEST` lists each time",
            ("GUEST", "TIMES", "LATEST", "REASON"),
            ((e.outcome.vm, counts[uuid], format_moment(e.time), e.outcome.reason) for uuid, e in latest.items()),
        )


def _print_actions(events: list[Event]) -> None:
    print_table(
        "Actions, with results as measured on this host",
        ("TIME", "GUEST", "BY", "ACTION", "RESULT", "REASON"),
        (
            (
                format_moment(e.time),
                e.outcome.vm,
                e.by,
                e.outcome.kind.replace("_", " "),
                _result(e),
                e.outcome.reason,
            )
            for e in events
        ),
    )


def _result(event: Event) -> str:
    parts = [event.outcome.detail if event.outcome.ok else f"NOT COMPLETED: {event.outcome.detail}"]
    for label, key in (("A_m", "a_m"), ("A_n", "a_n"), ("A_b", "a_b")):
        before, after = (number(getattr(scores, key, None)) for scores in (event.before, event.after))
        if after:
            parts.append(f"{label} {before} to {after}" if before else f"{label} {after}")
    return "; ".join(parts)


def report(
    context: typer.Context, since: Since = "24h", until: Until = "now", config: Config = None, json: Json = False
) -> None:
    """Sum up which guests did how much remote I/O, and what would change."""
    start, end = _period(since, until)
    usage = Usage()
    for stretch in Recording(settings_from(context, config)).usage(start, end):
        usage.add(stretch)
    if not usage.seconds:
        raise Failure(
            f'nothing is recorded since {format_moment(start)}; run the daemon first, as with mode = "observe"'
        )
    gain = gain_of(usage)
    guests = sorted(usage.guests.items(), key=lambda item: (-item[1].remote_events, -item[1].events, item[1].name))
    if json:
        print_json(
            {"host": socket.gethostname(), "since": start, "until": end, "observed_s": round(usage.seconds)}
            | {"modes": usage.modes, **msgspec.structs.asdict(gain)}
            | {"vms": [{"uuid": uuid, **msgspec.structs.asdict(guest)} for uuid, guest in guests]}
        )
        return
    modes = listed(sorted(usage.modes))
    period = f"between {format_moment(start)} and {format_moment(end)}"
    say(f"{socket.gethostname()} was watched for {duration(usage.seconds)} {period}, in mode {modes}.")
    say(gain.conclusion)
    say()
    _print_guests([guest for _, guest in guests])


def _print_guests(guests: list[GuestUsage]) -> None:
    nova = {"INSTANCE": "instance", "PROJECT": "project"} if any(guest.tenancy for guest in guests) else {}
    print_table(
        "Guests: events are measured, and how many were remote is estimated from where each guest was",
        ("GUEST", *nova, "EVENTS/S", "REMOTE EVENTS", "REMOTE", "AVOIDABLE", "PINNED BY"),
        (
            (
                guest.name,
                *(getattr(guest.tenancy, key, None) for key in nova.values()),
                None if guest.blind_s and not guest.events else number(guest.events / guest.seconds, ",.0f"),
                number(guest.remote_events, ",.0f"),
                *(number(part / guest.events, ".0%") if guest.events else None for part in _remote_parts(guest)),
                "operator" if guest.operator_pinned else "device" if guest.memory_pinned else None,
            )
            for guest in guests
        ),
    )
    print_table(
        "What would change", ("GUEST", "PLAN"), ((guest.name, guest.change) for guest in guests if guest.change)
    )
    if misplaced := [guest for guest in guests if guest.misplaced]:
        print_table("Badly placed when last seen", ("GUEST", "VERDICT"), ((g.name, g.verdict) for g in misplaced))
    # What was recorded before there were verdicts has only its counts.
    judged = (guest for guest in guests if guest.misplaced_s or not guest.verdict)
    stuck = [guest for guest in judged if guest.intensive_remote_events and not guest.change]
    if stuck:
        print_table("What would stay remote", ("GUEST", "REASON"), ((guest.name, guest.reason) for guest in stuck))


def _remote_parts(guest: GuestUsage) -> tuple[float, float]:
    return guest.remote_events, guest.avoidable_events
