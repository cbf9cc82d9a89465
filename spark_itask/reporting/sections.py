"""What a report says, apart from how it is laid out."""

from collections.abc import Sequence
from typing import NamedTuple

import zc_serializer
from _spark_plugin.settings import format_bytes
from spark_itask.reporting.advice import ADVICE
from spark_itask.runtime.counters import Sample, Stats
from spark_itask.spark.failures import CRASHED
from zc_serializer.fallback import Code

_CAUSE = "interrupts by "


class Section(NamedTuple):
    title: str
    sentences: Sequence[str] = ()
    table: Sequence[Sequence[str]] = ()  # the first row is the header
    timeline: Sequence[Sample] = ()
    advice: Sequence[tuple[str, str]] = ()  # what happened, and what to do about it


def printable(name: str) -> str:
    """Escapes control characters, and others that cannot be printed."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in name)


def sections(
    itasks: Stats, shuffles: "zc_serializer.Stats | None", enough: Sequence[str]
) -> list[Section]:
    """`enough` has sentences on the settings under which failed tasks would have fitted."""
    found = [*_memory(itasks, enough), _itasks(itasks), *_failures(itasks), *_shuffles(shuffles)]
    has_run = itasks.functions or itasks.counters or itasks.requeues or itasks.failures
    if has_run or shuffles not in (None, zc_serializer.Stats()):
        return found
    nothing = "This application has done nothing yet with the plugin. Run an action first."
    return [Section("Nothing yet", [nothing]), *found]


def _memory(stats: Stats, enough: Sequence[str]) -> list[Section]:
    sentences = []
    if stats.functions or (stats.requeues and stats.peak_memory):
        peak = format_bytes(stats.peak_memory)
        sentences.append(f"The most that one worker had resident was {peak}.")
    if mapped := [sample.memory for sample in stats.timeline if sample.resident is not None]:
        sentences.append(f"The most address space that one had was {format_bytes(max(mapped))}.")
    if stats.limit:
        sentences.append(f"The limit was {stats.limit}.")
    if crashed := stats.counters.get(CRASHED):
        sentences.append(
            f"Workers that crashed or were killed: {crashed:,}. One that the plugin did not end "
            "itself is not in the peak. If memory killed it, set spark.itask.memory below the "
            "limit that did."
        )
    if (unnamed := stats.failed_tasks - sum(f.failed_tasks for f in stats.functions.values())) > 0:
        sentences.append(f"Failed attempts that left no counters, and no peak: {unnamed:,}.")
    if stats.requeues:
        sentences.append(f"Task attempts that were requeued on a fresh worker: {stats.requeues:,}.")
    return [Section("Memory", [*sentences, *enough], timeline=stats.timeline)] if sentences else []


def _failures(stats: Stats) -> list[Section]:
    sentences = [
        f"Stage {stage}, {attempts:,} failed attempt{'s' * (attempts != 1)}: {printable(error)}"
        for stage, attempts, error in stats.failures
    ]
    return [Section("Failures", sentences)] if sentences else []


def _itasks(stats: Stats) -> Section:
    if not stats.functions:
        none = (
            "No interruptible task has finished. Decorate a partition function with "
            "@interruptible, or set spark.itask.operators=true."
        )
        return Section("Interrupts and spills", [none])
    counted = ["tasks", "records", "interrupts", "replays", "spills"]
    if stats.failed_tasks:
        counted.insert(1, "failed_tasks")
    if stats.requeues:
        counted.insert(-3, "requeues")
    titles = (column.removesuffix("_tasks") for column in counted)
    header = ["function", *titles, "spilled", "parked", "peak"]
    rows = [
        [
            printable(name),
            *(f"{getattr(own, column):,}" for column in counted),
            format_bytes(own.bytes_spilled),
            f"{own.seconds_parked:.1f} s",
            format_bytes(own.peak_memory),
        ]
        for name, own in stats.functions.items()
    ]
    causes = ", ".join(
        f"{count:,} by {name.removeprefix(_CAUSE)}"
        for name, count in stats.counters.items()
        if name.startswith(_CAUSE)
    )
    return Section("Interrupts and spills", [f"Interrupts: {causes or 'none'}."], [header, *rows])


def _shuffles(stats: "zc_serializer.Stats | None") -> list[Section]:
    if stats is None:
        off = "The serializer is off. Set spark.python.serializer=zc_serializer.ZCSerializer."
        return [Section("Shuffles", [off])]
    if stats == zc_serializer.Stats():
        none = "The serializer is on, and no keyed RDD shuffle has run. DataFrames do not use it."
        return [Section("Shuffles", [none])]
    routes = [
        ["route", "records", "bytes"],
        ["exchange", f"{stats.exchange_records:,}", format_bytes(stats.exchange_bytes)],
        ["inline", f"{stats.inline_records:,}", format_bytes(stats.inline_bytes)],
    ]
    savings = {
        "of shared values was written only once": stats.deduplicated_bytes,
        "of buffers arrived with no copy": stats.mapped_bytes,
        "was fetched from other executors": stats.fetched_bytes,
    }
    notes = [f"{format_bytes(amount)} {what}." for what, amount in savings.items() if amount]
    advice = [
        (
            f"{records:,} records: " * bool(records) + printable(reason),
            ADVICE[stats.fallback_codes.get(reason, Code.OTHER)],
        )
        for reason, records in sorted(stats.fallbacks.items(), key=lambda entry: -entry[1])
    ]
    if stats.reduced_values:
        slow = f"{stats.reduced_values:,} values were copied through their __reduce__."
        advice.append((slow, "Built-in types, named tuples and dataclasses are faster."))
    if stats.copied_segments:
        kept = f"{stats.copied_segments:,} segments were copied, since reducers kept many records."
        advice.append((kept, "Nothing: this is what bounds the memory that kept records pin."))
    return [
        Section("Shuffles", notes, routes),
        *_reuse(stats),
        Section("Fallbacks", [] if advice else ["None."], advice=advice),
    ]


def _reuse(stats: "zc_serializer.Stats") -> list[Section]:
    sentences = []
    if stats.cached_records:
        sentences.append(
            f"{stats.cached_records:,} records were cached as {format_bytes(stats.cached_bytes)} "
            f"of segments, and tasks read {stats.cache_segments_read:,} segments."
        )
    if stats.broadcasts:
        sentences.append(
            f"Large broadcasts: {stats.broadcasts:,}, of {format_bytes(stats.broadcast_bytes)}. "
            f"Loads by workers: {stats.broadcast_loads:,}, which mapped "
            f"{format_bytes(stats.broadcast_mapped_bytes)} of buffers with no copy."
        )
    if stats.stock_caches or stats.stock_broadcasts:
        sentences.append(
            f"Left to stock, for the reasons below: {stats.stock_caches:,} of the caches and "
            f"{stats.stock_broadcasts:,} of the broadcasts."
        )
    return [Section("Caches and broadcasts", sentences)] if sentences else []
