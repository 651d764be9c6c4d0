"""Gives a new run its checkpoint path, by how it relates to the earlier runs of this process."""

import itertools
import os

from ...checkpoint.paths import default_path, resolved_path
from ..signals import from_rank_0
from . import fingerprint, job, timestamps
from .run import MEMORY, Location, Phase, Run, history, latest_at, warn


def choose_path(run: Run, named: str | os.PathLike[str] | None, fallback: str | None, dataset: object) -> None:
    """Set `run.path`, and add the run to the history. It is collective.

    The path is the `named` one, else the job's, else the `fallback`. A later run gets a folder below that.
    """
    run.location = _location(named, fallback)
    base = run.location.base
    near = [each for each in reversed(history) if base in (each.location.base, each.path)]
    latest = [each for each in near if not base or each is latest_at(each.path)]
    own = next((each for each in latest if each.owner() is run.owner()), None)
    if own and _continues(run, own):
        _take_free_path(run)
        _count_on_from(run, own)
    elif earlier := next((each for each in latest if _repeats(run, each, dataset)), None):
        _replace(run, earlier)
    elif named and latest:
        _share_named_path(run, latest[0])
    else:
        _take_free_path(run)
    history.append(run)


def _location(named: str | os.PathLike[str] | None, fallback: str | None) -> Location:
    path = named or default_path() or fallback
    given = resolved_path(path) if path else None
    first = from_rank_0(given)  # Ranks read their clocks at different moments.
    if first and given and timestamps.parts_around_now(first) == timestamps.parts_around_now(given):
        given = first
    base = next((each.location.base for each in history if each.location.given == given), given)
    return Location(given, base, is_numbered=not named and (bool(default_path()) or base == MEMORY))


def _continues(run: Run, earlier: Run) -> bool:
    return earlier.phase is Phase.FINISHED and run.plan == earlier.plan and _goes_beyond(run, earlier)


def _goes_beyond(run: Run, earlier: Run) -> bool:
    return run.limit > earlier.limit or (earlier.is_cut_short and run.limit == earlier.limit)


def _repeats(run: Run, earlier: Run, dataset: object) -> bool:
    """Whether `run` is a retry of `earlier`, or the same cell of a notebook run again."""
    has_same_owner = run.owner() is earlier.owner()
    starts_alike = (run.initial_weights, run.settings) == (earlier.initial_weights, earlier.settings)
    match earlier.phase:
        case Phase.MADE:
            return has_same_owner and run.plan == earlier.plan
        case Phase.RAISED:
            is_retry = starts_alike and run.identity.may_be_retry_of(earlier.identity)
            return has_same_owner or (is_retry and run.location.base is not None)
        case Phase.DIVERGED:
            return has_same_owner
        case Phase.FINISHED if earlier.data_digest:
            return run.plan == earlier.plan and starts_alike and fingerprint.of_data(dataset) == earlier.data_digest
        case _:
            return False


def _share_named_path(run: Run, earlier: Run) -> None:
    """A further stage of the same model saves below the path. Any other run loads what is there."""
    run.path = run.location.base
    if earlier.phase is not Phase.FINISHED or run.plan != earlier.plan:
        return  # Loading refuses another plan, and says what has changed.
    if _goes_beyond(run, earlier) and not run.modules.isdisjoint(earlier.modules):
        _take_free_path(run)
        return
    has_higher_limit = run.limit > earlier.limit and run.identity.rate == earlier.identity.rate
    # In a job, a restart would give the earlier run this one's state.
    if not has_higher_limit or job.is_elastic_job():
        run.refusal = (
            f"this script has already finished another run at {run.path}, whose result this one would take for "
            "its own: give each a `checkpoint` path of its own, or leave `checkpoint` out"
        )


def _count_on_from(run: Run, earlier: Run) -> None:
    run.finished_steps = earlier.finished_steps
    run.continued = earlier
    run.outcome = earlier.outcome


def _replace(run: Run, earlier: Run) -> None:
    run.path = earlier.path
    run.location.number = earlier.location.number
    run.identity = earlier.identity
    run.previous_outcome = earlier.previous_outcome
    run.depends_on_previous = earlier.depends_on_previous
    if earlier.continued and run.owner() is earlier.owner():
        _count_on_from(run, earlier.continued)


def _take_free_path(run: Run) -> None:
    location = run.location
    if location.base is None:
        return
    siblings = [each for each in history if each.location.base == location.base]
    numbers = itertools.count(max((each.location.number for each in siblings), default=1))
    location.number = next(number for number in numbers if not latest_at(location.path_at(number)))
    run.path = location.path_at(location.number)
    finished = [each for each in siblings if each.phase is Phase.FINISHED]
    sharing_modules = [each for each in finished if not run.modules.isdisjoint(each.modules)]
    if finished:
        run.previous_outcome = (sharing_modules or finished)[-1].outcome
        run.depends_on_previous = bool(sharing_modules or os.environ.get("FLEXOR_RESUME_FROM"))
    if location.base not in (run.path, MEMORY):
        warn("%s is an earlier run's of this script, so this one saves to %s", location.base, run.path)
