"""Drives the scraper and the samplers of one local server through the phases of a load."""

from msgspec.structs import replace

from stallscope.engines.address import NOWHERE, Address
from stallscope.engines.discovery import Discovery
from stallscope.engines.settings import with_command_line
from stallscope.observe import conditions
from stallscope.observe.scraper import Scraper
from stallscope.run.manifest import Manifest, MissingSignal
from stallscope.run.tables import Emit
from stallscope.run.writer import RunWriter
from stallscope.workflows import startup_facts
from stallscope.workflows.instruments import Instruments


class ServerObserver:
    """Its methods are in the order of a recording, and only `stop` is sure to be called.

    Ranks without a server of their own are at the address `NOWHERE`.
    """

    def __init__(self, address: Address, found: Discovery, instruments: Instruments) -> None:
        self.address, self.found, self.instruments = address, found, instruments
        self._scraper = Scraper(address, found.engine)

    @property
    def went_away(self) -> bool:
        return self._scraper.was_refused

    def describe(self, manifest: Manifest) -> Manifest:
        """Adds what the server's processes and their host show."""
        found, instruments, sampler = self.found, self.instruments, self.instruments.sampler
        invocation = instruments.arguments, instruments.environment
        manifest = replace(
            manifest,
            server=with_command_line(manifest.server, found.engine, *invocation),
            hardware=conditions.describe_hardware(sampler.gpus if sampler else None),
            caches=replace(manifest.caches, page=conditions.describe_page_cache(bool(sampler))),
            missing=tuple(instruments.missing),
        )
        if instruments.access:
            manifest = startup_facts.with_settings(manifest, found, instruments)
        if instruments.root is not None:
            from stallscope.workflows.served_model import with_served_model

            manifest = with_served_model(manifest, found, instruments.root)
        return manifest

    def start(self, writer: RunWriter) -> None:
        """Before the warm-up."""
        self.instruments.start(writer.emit)

    def begin_load(self, emit: Emit) -> None:
        if self._scraper.address is not NOWHERE:
            self._scraper.start(emit)
        self.instruments.ask_for_kernels("stalls")

    def end_load(self, patient: bool) -> bool:
        """Whether the engine was seen to run several sequences, or drafts, in a step."""
        self._scraper.stop(patient=patient, linger=self.instruments.access is not None)
        return self._scraper.saw_several or self._scraper.saw_drafts

    def ask_for_kernels(self) -> bool:
        """Whether a window of kernels now waits for some steps."""
        return self.instruments.ask_for_kernels("after")

    def stop(self) -> tuple[MissingSignal, ...]:
        self._scraper.stop()
        self.instruments.stop()
        return (*self._scraper.missing, *self.instruments.missing_since_start())
