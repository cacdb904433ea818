"""Find the optional steps that spoil a model, so that only those are left out."""

from collections.abc import Callable, Collection, Sequence

# It builds with these steps, and returns what is wrong with the result, or None.
Attempt = Callable[[frozenset[str]], str | None]


def spoiling_steps(
    steps: Sequence[str], fusions: Collection[str], attempt: Attempt, fault_with_all: str | None = None
) -> dict[str, str]:
    """The steps to leave out, each with the fault that it causes. There are none if no attempt is right.

    The last attempt that came out right is the one with exactly the other steps. `fault_with_all` saves the first
    attempt, where that has been made.
    """
    faults: dict[frozenset[str], str | None] = {frozenset(steps): fault_with_all} if fault_with_all else {}

    def fault_of(chosen: frozenset[str]) -> str | None:
        if chosen not in faults:
            faults[chosen] = attempt(chosen)
        return faults[chosen]

    ladder = (frozenset(steps), frozenset(fusions), frozenset[str]())
    kept = next((chosen for chosen in ladder if fault_of(chosen) is None), None)
    if kept is None:
        return {}
    # Put the others back by bisection. A step may be wrong only beside another, so each group joins all kept so far.
    spoiling, groups = {}, [[step for step in steps if step not in kept]]
    while groups:
        group = groups.pop()
        if (fault := fault_of(kept.union(group))) is None:
            kept = kept.union(group)
        elif len(group) == 1:
            spoiling[group[0]] = fault
        else:
            groups += [group[len(group) // 2 :], group[: len(group) // 2]]
    return spoiling
