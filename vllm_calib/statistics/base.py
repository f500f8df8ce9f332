"""What a statistic is given, and what it must provide."""

from typing import NamedTuple

from torch import Tensor

from vllm_calib.capture.model_taps import ModelTaps
from vllm_calib.capture.step import Step
from vllm_calib.capture.tap import Tap
from vllm_calib.options import Options
from vllm_calib.store.shares import Place, Share, index_of


class Site(NamedTuple):
    """A statistic's state at one place in the model."""

    rows_per_token: int
    fields: dict[str, Tensor]
    """Live tensors. `counts` holds the rows added, and the audit checks all for NaN."""
    share: Share


class Statistic:
    """Allocates its state when the model loads, and only updates it in place afterwards."""

    expert_axis = 0

    def __init__(self, taps: ModelTaps, options: Options) -> None:
        self.sites: dict[str, Site] = {}
        """Those of which this worker has a share."""

    def keep(self, tap: Tap, **totals: str) -> None:
        """Make a site of a tap's counts and some of its totals, given as field=total."""
        fields = {field: tap.total(total) for field, total in totals.items()}
        fields["counts"] = tap.total("counts")
        if tap.adds:
            self.sites[tap.site] = Site(tap.rows_per_token, fields, tap.share)

    def begin_step(self, step: Step) -> None:
        """Runs on the host before each real forward pass, with the mask set."""

    def end_step(self, step: Step) -> None:
        """Runs after it."""

    def settle(self) -> None:
        """Bring the sites up to date. Runs between steps, before they are read."""

    def stored(self, site: str, domains: int) -> dict[str, Tensor]:
        """A site's fields as the record holds them, for a run with this many domains."""
        return self.sites[site].fields

    def part(self, site: str, domains: int) -> dict[str, Tensor]:
        """The same, for a worker that is one of several."""
        fields = dict(self.stored(site, domains))
        if self.sites[site].share.first_column:
            del fields["counts"]
        return fields

    def place(self, site: str, field: str) -> Place:
        return self.sites[site].share.place(field, self.expert_axis)

    def own(self, site: str, whole: dict[str, Tensor]) -> dict[str, Tensor]:
        """This worker's share of a record's site."""
        return {
            n: tensor[index_of(self.place(site, n), tensor.dim())] for n, tensor in whole.items()
        }

    def restore(self, site: str, stored: dict[str, Tensor], tokens: int) -> None:
        """The inverse of `stored`, in place, for a run that has captured this many tokens."""
        for name, live in self.sites[site].fields.items():
            live[: len(stored[name])].copy_(stored[name])

    def clear(self) -> None:
        for site in self.sites.values():
            for live in site.fields.values():
                live.zero_()

    def stored_bytes(self) -> int:
        """The size of its files, as far as that is known before the run."""
        sites = (site for site in self.sites.values() if site.share.restores)
        return sum(tensor.nbytes for site in sites for tensor in site.fields.values())


class ByDomain(Statistic):
    """The first dimension of each field is the domain."""

    expert_axis = -1

    def stored(self, site: str, domains: int) -> dict[str, Tensor]:
        return {name: tensor[:domains] for name, tensor in self.sites[site].fields.items()}
