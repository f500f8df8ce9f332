"""A run's data. One that goes on gets the statistics, rules and date that it began with."""

import sys
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

from vllm_calib.config.settings import Selection
from vllm_calib.data.files import FIRST_READING, READING, Data
from vllm_calib.errors import CalibError
from vllm_calib.passes.prompts import Tokenized, tokenized
from vllm_calib.passes.run.job import Job
from vllm_calib.store.manifest import Manifest
from vllm_calib.store.run import MANIFEST, PREVIOUS, open_manifest

LONGEST_RUN = 14
"""Days before its last checkpoint on which a run that kept no date may have begun."""


def read_data(job: Job) -> Data:
    reading = READING
    if begun := _begun(job):
        reading = begun[0].data.reading or FIRST_READING
        if reading > READING:
            raise CalibError(f"a later release began {begun[1].parent}: upgrade vllm-calib")
    answers = job.source.answers and not job.generation.max_new_tokens
    return Data(replace(job.source, answers=answers, reading=reading))


def selection_of(job: Job) -> Selection:
    """A statistic that has become a default since the run began is not added halfway."""
    asked = job.selection
    if (begun := _begun(job)) and "expert-pairs" not in begun[0].statistics:
        return Selection(asked.named, asked.if_possible - {"expert-pairs"})
    return asked


def read_prompts(
    job: Job, data: Data, config: Any, folder: Path, template_time: str | None = None
) -> Tokenized:
    """They wait in `folder`. `template_time` takes the place of that of a run that is resumed."""
    new_tokens = job.generation.max_new_tokens
    read = partial(tokenized, data, config, folder, job.text_window, new_tokens=new_tokens)
    if begun := _begun(job):
        template_time = template_time or begun[0].data.template_time
    if template_time:
        return read(progress=job.progress, now=datetime.fromisoformat(template_time))
    if not begun:
        return read(progress=job.progress)

    facts, file = begun
    saved = datetime.fromtimestamp(int(file.stat().st_mtime))
    found = read(progress=job.progress, now=saved)
    wanted = facts.identity and facts.identity.prompts_sha256
    if found.spool.sha256 == wanted or not found.facts.template_time:
        return found
    if (facts.data.sha256, facts.data.prompts) != (data.sha256, found.spool.count):
        return found
    for day in (saved - timedelta(days) for days in range(1, LONGEST_RUN + 1)):
        if job.progress:
            print(f"The run kept no date for its template. Trying {day.date()}", file=sys.stderr)
        if (other := read(now=day)).spool.sha256 == wanted:
            return other
    return found


def _begun(job: Job) -> tuple[Manifest, Path] | None:
    """The manifest of the run that is resumed. If none opens, the resume says why."""
    stats, checkpoint = job.layout.stats, job.layout.checkpoint
    files = stats / MANIFEST, checkpoint / MANIFEST, checkpoint / PREVIOUS
    for file in (*files, job.layout.of_stage(0).stats / MANIFEST) * job.resume:
        with suppress(CalibError, OSError):
            return open_manifest(file).facts, file
    return None
