"""What the environment says of the job that this process belongs to."""

import os

#: The name of any launch outside a job, such as by torchrun. Checkpoints hold it.
_LAUNCHER = "launcher"


def name() -> str | None:
    """What a checkpoint records as its job. It is None for a plain `python`."""
    return os.environ.get("FLEXOR_JOB_UID") or (_LAUNCHER if "TORCHELASTIC_RUN_ID" in os.environ else None)


def is_current(recorded: str | None) -> bool:
    """Whether this job wrote a checkpoint that records that name.

    All launches outside a job have the same name, so there it counts only after a restart.
    """
    if recorded is None or recorded != name():
        return False
    has_restarted = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)) > 0 or _round() > 1
    return recorded != _LAUNCHER or has_restarted


def is_elastic_job() -> bool:
    """Whether this is an ElasticJob, on a cluster or under `flexor local`."""
    return "FLEXOR_JOB_UID" in os.environ


def is_restart_in_job() -> bool:
    return is_elastic_job() and _round() > 1


def has_agent() -> bool:
    return "FLEXOR_WORKER_CHANNEL" in os.environ


def launch() -> int:
    """Which call of torchrun in the job's command this is."""
    return int(os.environ.get("FLEXOR_LAUNCH", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _round() -> int:
    return int(os.environ.get("FLEXOR_ROUND", 1))
