"""One cluster of the simulated GPU: its state, and the voice in which it reports.

Threads are numbered through the cluster, `cta * cta_threads + thread`. Every operation takes a sorted array of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

from layoutalg.diagnostics import LayoutError, Rule
from layoutalg.diagnostics.rules.hazards import NEVER_WRITTEN, NOT_ON_TARGET, WARP_DIVERGENCE
from layoutalg.sim.machine.clocks import WARP, Clocks
from layoutalg.sim.machine.targets import features_of, targets_with
from layoutalg.sim.machine.values import Array, Bits

Queue = Literal["ld", "st", "async"]


class Options(NamedTuple):
    """`strict` demands all that the manual does. `late` holds asynchronous work back until something waits for it."""

    target: str
    strict: bool
    hazards: bool
    late: bool


class _Work(NamedTuple):
    site: int
    run: Callable[[], None]
    signals: bool


class Machine:
    """`describe` puts a site, the front end's number for an instruction, into words."""

    def __init__(
        self, options: Options, ctas: int, cta_threads: int, describe: Callable[[int], str], base: int = 0, now: int = 0
    ) -> None:
        self.target, self.strict, self.hazards, self.late = options
        self.features = features_of(options.target)
        self.ctas = ctas
        self.cta_threads = cta_threads
        self.clocks = Clocks(ctas * cta_threads, base, now)
        self.describe = describe
        self.site = 0
        self.forms: set[str] = set()
        self._queues: dict[tuple[Queue, int], list[_Work]] = {}

    def begin(self, site: int) -> None:
        self.site = site
        self.clocks.now += 1

    def name_thread(self, thread: int, base: int | None = None) -> str:
        cta, local = divmod(int(thread) + (self.clocks.base if base is None else base), self.cta_threads)
        return f"thread {local}" + (f" of CTA {cta}" if self.ctas > 1 or self.clocks.base else "")

    def error(self, rule: Rule, thread: int, message: str) -> LayoutError:
        return rule.error(f"{self.describe(self.site)}, {self.name_thread(thread)}: {message}")

    def require(self, feature: str, thread: int) -> None:
        if feature not in self.features:
            raise self.error(NOT_ON_TARGET, thread, f"{self.target} lacks {feature}; {targets_with(feature)} have it")

    def require_defined(self, bits: Bits, threads: Array | int, use: str | Callable[[tuple[int, ...]], str]) -> None:
        """`use` names what the bits are about to reach, or gives that name for the index of the first bad one."""
        if bits.defined is None or not self.hazards or (index := bits.first_undefined()) is None:
            return
        sources = " or ".join(text if site is None else f"{self.describe(site)}, {text}" for site, text in bits.origins)
        raise self.error(
            NEVER_WRITTEN,
            threads if isinstance(threads, int) else threads[index[0]],
            f"undefined bits reach {use if isinstance(use, str) else use(index)}"
            + (f"; they come from {sources}" if sources else ""),
        )

    def whole_warps(self, threads: Array) -> list[int]:
        """The first thread of each warp in `threads`, which must hold all of each."""
        firsts: list[int] = threads[::WARP].tolist()
        lasts = threads[WARP - 1 :: WARP].tolist()
        for position, first in enumerate(firsts):
            if first % WARP or position >= len(lasts) or lasts[position] != first + WARP - 1:
                count = int((threads // WARP == first // WARP).sum())
                raise self.error(WARP_DIVERGENCE, first, f"only {count} of its warp's 32 threads run the instruction")
        return firsts

    def common_to_warps(self, threads: Array, values: Array, what: str) -> list[int]:
        """The one value that each whole warp gives."""
        rows = values.reshape(-1, WARP)
        differs = (rows != rows[:, :1]).ravel()
        if differs.any():
            at = int(differs.argmax())
            message = f"{what} is {int(values[at]):#x}, but {int(rows[at // WARP, 0]):#x} in the warp's first thread"
            raise self.error(WARP_DIVERGENCE, threads[at], message)
        common: list[int] = rows[:, 0].tolist()
        return common

    def issue(self, queue: Queue, thread: int, run: Callable[[], None], signals: bool = False) -> None:
        """Does asynchronous work: now, or under a late schedule when it is waited for."""
        if self.late:
            self._queues.setdefault((queue, thread), []).append(_Work(self.site, run, signals))
        else:
            run()

    def land(self, queue: Queue, thread: int, until_signal: bool = False) -> None:
        pending, site = self._queues.get((queue, thread), []), self.site
        while pending:
            self.site, run, signals = pending.pop(0)
            run()
            if signals and until_signal:
                break
        self.site = site

    def land_a_signal(self) -> bool:
        """Completes the work up to one commit, if one is held back. For when no thread can run."""
        for (queue, thread), pending in self._queues.items():
            if any(work.signals for work in pending):
                self.land(queue, thread, until_signal=True)
                return True
        return False

    def land_all(self) -> None:
        for queue, thread in self._queues:
            self.land(queue, thread)
