"""Merges the hosts' answers into one survey. Rates are a second, so that recordings and samples compare."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

Record = dict[str, Any]


def merge(answers: Mapping[str, Record]) -> Record:
    """An answer has a `recording`, a `sample`, or the reason why the host was `left_out`."""
    hosts, guests, left_out = [], [], []
    for host, answer in sorted(answers.items()):
        if "recording" in answer:
            seconds = answer["recording"]["observed_s"]
            source, own = "recording", [_recorded(guest, seconds or 1) for guest in answer["recording"]["vms"]]
        elif "sample" in answer:
            changing = {action["uuid"] for action in answer["sample"]["actions"] if "hold" not in action["kind"]}
            source, seconds, own = "sample", None, [_sampled(guest, changing) for guest in answer["sample"]["vms"]]
        else:
            left_out.append({"host": host, "reason": answer["left_out"]})
            continue
        guests += [{"host": host, **guest} for guest in own]
        hosts.append({"host": host, "source": source, "observed_s": seconds, **_totals(own)})
    return {
        "version": 1,
        "totals": {"hosts": len(hosts), **_totals(guests)},
        "hosts": sorted(hosts, key=_most_remote_first),
        "guests": sorted(guests, key=_most_remote_first),
        "left_out": left_out,
    }


def _recorded(guest: Record, seconds: float) -> Record:
    """Averaged over the whole recording, so that the guests of a host add up although they came and went."""
    events, remote = guest["events"], guest["remote_events"]
    blind = guest["blind_s"] and not events
    untraced = blind or (events and guest["untraced_events"] >= events)
    rates = _rates(None if blind else events / seconds, None if untraced else remote / seconds)
    return _guest(guest, rates, bool(guest["change"]), guest["change"] or guest["reason"])


def _sampled(guest: Record, changing: set[str]) -> Record:
    rates = _rates(guest["vior"]["events_per_s"], guest["vior"]["remote_events_per_s"])
    return _guest(guest, rates, guest["uuid"] in changing, guest["reason"])


def _guest(guest: Record, rates: Record, would_change: bool, reason: str) -> Record:
    pinned_by = "operator" if guest["operator_pinned"] else "device" if guest["memory_pinned"] else None
    names = {key: guest[key] for key in ("name", "uuid", "tenancy")}
    return {**names, **rates, "pinned_by": pinned_by, "would_change": would_change, "reason": reason}


def _rates(events: float | None, remote: float | None) -> Record:
    return {
        "events_per_s": None if events is None else round(events, 1),
        "remote_events_per_s": None if remote is None else round(remote, 1),
        "remote_share": round(remote / events, 4) if events and remote is not None else None,
    }


def _totals(guests: list[Record]) -> Record:
    def total(key: str) -> float | None:
        known = [guest[key] for guest in guests if guest[key] is not None]
        return sum(known) if known or not guests else None

    counts = {"guests": len(guests), "would_change": sum(guest["would_change"] for guest in guests)}
    return {**counts, **_rates(total("events_per_s"), total("remote_events_per_s"))}


def _most_remote_first(row: Record) -> tuple[float, float]:
    return -(row["remote_events_per_s"] or 0), -(row["events_per_s"] or 0)
