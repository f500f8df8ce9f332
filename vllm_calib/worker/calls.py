"""Define what the driver can ask of each worker. Calls and answers travel as plain data.

The driver imports this before it may import vLLM.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from vllm_calib.config.registry import COVARIANCE
from vllm_calib.errors import CalibError
from vllm_calib.store.draft import LayerResult
from vllm_calib.store.shares import AxisRanges
from vllm_calib.worker.overrides import exits, thinking

if TYPE_CHECKING:
    from vllm_calib.worker.capture.session import Session

R = TypeVar("R")
NO_CAPTURE = (
    "this engine captures no statistic: set VLLM_CALIB_CAPTURE_IMATRIX=1, "
    "or another's switch, before it starts"
)


class Call(Struct, Generic[R], tag=True):
    """Asks something of a worker.

    A subclass is the message, and its `run` declares the type of the answer.
    """

    def run(self, session: "Session") -> R:
        """Carry out the call in the worker, between two steps."""
        raise NotImplementedError

    def answer(self, runner: Any) -> R | None:
        """Answer the call, or return None if capture is off and there is no session."""
        session = getattr(runner, "calib", None)
        return None if session is None else session.between(self.run)

    def parse(self, answer: Any) -> R:
        kind = type(self).run.__annotations__["return"]
        if answer is None and kind is not None and not isinstance(self, RunnerCall):
            raise CalibError(NO_CAPTURE)
        return msgspec.convert(answer, kind)


class RunnerCall(Call[R]):
    """Runs on vLLM's model runner, and so works with capture off too."""

    def answer(self, runner: Any) -> R:
        return self.run(runner)


def plain(message: Any) -> Any:
    return msgspec.to_builtins(message, builtin_types=(bytes,))


def received(message: dict[str, Any]) -> Call[Any]:
    return msgspec.convert(message, globals()[message["type"]])


class Shield(RunnerCall[None]):
    on: bool

    def run(self, runner: Any) -> None:
        exits.shield(self.on)


class Reload(RunnerCall[bool]):
    folder: str

    def run(self, runner: Any) -> bool:
        from vllm_calib.worker.overrides import reload

        return reload.reload_in_place(runner, self.folder)


class FirstBadWeight(RunnerCall[str | None]):
    def run(self, runner: Any) -> str | None:
        from vllm_calib.worker.overrides import reload

        return reload.first_bad_weight(runner)


class OpenStage(RunnerCall[bool]):
    """Open a stage, and answer whether the hidden states that it reads are all there."""

    stage: int
    lengths: list[int]
    """Of each prompt, by its number."""
    saves: bool
    """Whether its output goes to the disk. Otherwise only the device keeps it."""

    def run(self, runner: Any) -> bool:
        return runner.calib_stages.open(self.stage, self.lengths, self.saves)


class Checksums(NamedTuple):
    """Holds the checksums of the hidden states."""

    read: int
    written: int


class EndStage(RunnerCall[Checksums]):
    def run(self, runner: Any) -> Checksums:
        return runner.calib_stages.states.end_stage()


class ResultOrder(Struct):
    """Describes one result that `compress` is to write as compressed-tensors."""

    scheme: str
    folder: str
    group_sizes: list[tuple[int, dict[str, int | None]]]
    """The items of its allocation. A message can have no numbers as keys."""
    other_bits: list[tuple[int, dict[str, int]]]


class Gather(Call[None]):
    """Keep what the open stage's matrices read, so that they can be quantized."""

    orders: list[ResultOrder]
    method: str
    on_device: bool
    gguf: bytes = b""
    """The `GgufOrder` of any GGUF results, in MessagePack."""

    def run(self, session: "Session") -> None:
        from vllm_calib.worker.compressing.compressor import Compressor

        pipeline = session.stages
        if pipeline.compressor is None:
            weights, unused = pipeline.layers.weights.plain, pipeline.layers.unused_biases
            pipeline.compressor = Compressor(weights, unused, self.orders, self.gguf, self.method)
        pipeline.compressor.gather(session, self.on_device)


class QuantizeLayer(Call[list[LayerResult]]):
    layer: int
    room: int
    """Bytes for the solver."""

    def run(self, session: "Session") -> list[LayerResult]:
        return session.stages.compressor.quantize(self.layer, self.room)


class CopyTheRest(Call[None]):
    """Write the tensors outside the layers. The stage's tokens must have passed."""

    room: int
    """Bytes for the solver."""

    def run(self, session: "Session") -> None:
        session.stages.compressor.copy_the_rest(self.room)


class WaitForFiles(Call[None]):
    def run(self, session: "Session") -> None:
        session.stages.compressor.wait_for_files()


class Drive(Call[None]):
    """Say that requests now come from our driver, which numbers the domains for all engines."""

    folder: str
    """It takes temporary files, if the worker's host has it."""
    domains: list[str]

    def answer(self, runner: Any) -> None:
        thinking.enabled = True
        super().answer(runner)

    def run(self, session: "Session") -> None:
        session.requests.driven = True
        session.requests.domains = {name: index for index, name in enumerate(self.domains)}
        session.expect_domains()  # an idle engine's experts serve the other engines' rows
        for collector in session.statistics.values() if Path(self.folder).is_dir() else ():
            collector.folder = self.folder


class Captured(Call[dict[int, int]]):
    """Count the captured tokens of each request that has begun, by its number."""

    def run(self, session: "Session") -> dict[int, int]:
        notes = (request.calib for request in session.requests.live.values())
        return {note.number: note.captured for note in notes if note is not None}


class SiteCount(NamedTuple):
    statistic: str
    site: str
    rows_per_token: int
    first_column: int
    rows: int
    is_finite: bool


class Counts(Struct):
    tokens: int
    """Those that the mask let through."""
    is_torn: bool
    has_statistics: bool
    sites: list[SiteCount]


class Audit(Call[Counts]):
    def run(self, session: "Session") -> Counts:
        from vllm_calib.worker.capture.audit import site_counts

        sites = site_counts(session.statistics)
        return Counts(
            sum(session.own_tokens()), session.open_steps > 0, bool(session.statistics), sites
        )


class Description(Struct):
    sites: dict[str, list[str]]
    """By statistic."""
    stored_bytes: int
    moe_layers: list[str]
    max_layer: int | None
    requests: int
    options: dict[str, Any]
    domains: dict[str, int]
    first_tokens: set[int | None]
    """The model's BOS, and None for any other."""
    workers: int = 1


class Describe(Call[Description]):
    def run(self, session: "Session") -> Description:
        statistics, settings, requests = session.statistics, session.settings, session.requests
        bos = getattr(session.config.model_config.hf_text_config, "bos_token_id", None)
        return Description(
            sites={name: list(collector.sites) for name, collector in statistics.items()},
            stored_bytes=sum(collector.stored_bytes() for collector in statistics.values()),
            moe_layers=[layer.site for layer in session.taps.moe],
            max_layer=session.last_layer,
            requests=requests.count,
            options=settings.options.recorded(settings.capture),
            domains=dict(zip(requests.domains, session.own_tokens(), strict=False)),
            first_tokens={token if token == bos else None for token in requests.first_tokens},
        )


SiteRanges = dict[str, dict[str, AxisRanges]]
"""Where each field of each site lies in the whole."""


class OpenFile(Call[SiteRanges]):
    statistic: str
    sites: list[str]
    is_part: bool
    """Whether it will be joined with other workers' files."""

    def run(self, session: "Session") -> SiteRanges:
        collector, domains = session.statistics[self.statistic], len(session.requests.domains)
        collector.settle()
        read = collector.part if self.is_part else collector.stored
        by_site = {site: read(site, domains) for site in self.sites if site in collector.sites}
        live = (tensor for site in collector.sites.values() for tensor in site.fields.values())
        session.transfer.offer(self.statistic, by_site, live)
        parts = by_site if self.is_part else {}
        return {site: {name: collector.place(site, name) for name in parts[site]} for site in parts}


class ReadPiece(Call[bytes]):
    statistic: str

    def run(self, session: "Session") -> bytes:
        return session.transfer.next_piece(self.statistic)


class WritePiece(Call[None]):
    piece: bytes

    def run(self, session: "Session") -> None:
        session.transfer.incoming.append(self.piece)


class RestoreCounts(Call[None]):
    """Restore a record's counts. This comes before its files."""

    tokens_by_domain: list[int]
    bos_token_id: int | None

    def run(self, session: "Session") -> None:
        session.requests.first_tokens = {self.bos_token_id}
        if session.ranks.is_first_engine:
            tokens = session.tokens.new_tensor(self.tokens_by_domain)
            session.tokens[: len(tokens)] = tokens


class RestoreFile(Call[None]):
    """Restore a statistic from the file whose pieces were just written."""

    statistic: str

    def run(self, session: "Session") -> None:
        collector = session.statistics[self.statistic]
        for site, whole in session.transfer.received().items():
            if site in collector.sites and collector.sites[site].share.restores:
                collector.restore(site, collector.own(site, whole), int(session.tokens.sum()))


class Clear(Call[None]):
    """Clear the statistics, which are in a record now. Running requests go on from here."""

    def run(self, session: "Session") -> None:
        session.clear()


class StartOver(Call[None]):
    """Clear, and go on as after so many requests of these domains. None may be running."""

    requests: int = 0
    domains: list[str] = []

    def run(self, session: "Session") -> None:
        session.start_over(self.requests, self.domains)


class GoOn(Call[None]):
    """Continue an earlier engine's numbering of requests and domains, before the first request."""

    requests: int
    domains: list[str]

    def run(self, session: "Session") -> None:
        session.requests.count = self.requests
        session.requests.domains = {name: index for index, name in enumerate(self.domains)}


class Room(NamedTuple):
    size: int
    """The bytes that a layer group may need."""
    layers: list[tuple[list[str], int]]
    """The sites and bytes of each."""


class CovarianceRoom(Call[Room]):
    def run(self, session: "Session") -> Room:
        return Room(session.covariance.room, session.covariance.layers())


class OpenLayerGroup(Call[None]):
    """Give the covariance's memory to these sites."""

    sites: list[str]
    is_replay: bool
    """A replay drops all other statistics."""

    def run(self, session: "Session") -> None:
        session.covariance.open_layer_group(self.sites)
        if self.is_replay:
            session.statistics = {COVARIANCE: session.covariance}
            session.listeners.muted = True
            if session.stages is not None:
                session.stages.states.replay()
            session.requests.live = {}  # the runner forgets the last pass's only in its next step
            session.tokens.zero_()


class FlushRaw(Call[None]):
    def run(self, session: "Session") -> None:
        if session.listeners.shards is not None:
            session.listeners.shards.flush()


class Close(Call[None]):
    def run(self, session: "Session") -> None:
        session.close()
