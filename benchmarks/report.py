"""The results as Markdown and as JSON."""

from dataclasses import asdict

from benchmarks.results import FIRST_LOAD, PEERS, share_of_base

VERDICTS = {True: "met", False: "**missed**", None: "not measured"}


def markdown(cases):
    """A table of one suite's cases, without the columns that nothing was measured for."""
    rows = [_cells(case, _base(case, cases)) for case in sorted(cases, key=lambda case: case.target)]
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    lines = [headings, ["---"] * len(headings), *([row[heading] for heading in headings] for row in rows)]
    notes = [f"\n{case.target}, {case.name}: {case.note}" for case in cases if case.note]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), *notes])


def records(cases, passes):
    """One suite's cases for JSON, with the seconds of every pass beside their summary."""
    return [
        {
            "target": case.target,
            "case": case.name,
            "tools": {
                tool: asdict(timing) | {"passes": [repeat.timings[tool].seconds for repeat in repeats]}
                for tool, timing in case.timings.items()
                if timing
            },
            "goals": [{"goal": str(goal), "met": goal.is_met(case, _base(case, cases))} for goal in case.goals],
            "note": case.note,
        }
        for case, *repeats in zip(cases, *passes, strict=True)
    ]


def _base(case, cases):
    return next((other for other in cases if other.target == case.target and other.name == case.beside), None)


def _cells(case, base):
    def figure(tool, field):
        timing = case.timings.get(tool)
        return timing and getattr(timing, field)

    return {
        "Into": case.target,
        "Case": case.name,
        **{f"{tool} s": _number(figure(tool, "seconds")) for tool in ("tidegate", *PEERS, "floor")},
        **{f"{peer} / tidegate": _number(case.ratio(peer, "tidegate")) for peer in PEERS},
        "tidegate / floor": _number(case.ratio("tidegate", "floor")),
        "Of first load" if case.beside == FIRST_LOAD else "Of smallest": _number(share_of_base(case, base)),
        "Rows read": _number(figure("tidegate", "read"), ",d"),
        **{f"{tool} MB": _number(figure(tool, "megabytes"), ".0f") for tool in ("tidegate", *PEERS)},
        "Goals": "; ".join(f"{goal}: {VERDICTS[goal.is_met(case, base)]}" for goal in case.goals),
    }


def _number(value, form=".2f"):
    return "" if value is None else format(value, form)
