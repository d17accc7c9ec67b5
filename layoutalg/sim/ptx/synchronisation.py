"""Barriers of a warp, a CTA and a cluster; mbarriers; and fences."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator

import numpy as np

from layoutalg.diagnostics.rules.hazards import BAD_BARRIER, OUT_OF_BOUNDS
from layoutalg.sim.machine.barriers import Gate, Mbarrier
from layoutalg.sim.machine.clocks import WARP
from layoutalg.sim.machine.values import Array, Bits
from layoutalg.sim.ptx.decoding import ORDERINGS, SCOPES, SHARED, Builder, Decoder, Step
from layoutalg.sim.ptx.operands import Operand
from layoutalg.sim.ptx.state import Run, Wait

NAMED_BARRIERS = 16


def _teams(*keys: Array) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Each combination of keys, with the rows that have it."""
    table = np.array(keys, np.int64).T
    if (table == table[0]).all():
        yield tuple(table[0].tolist()), np.arange(len(table))
        return
    for combination in np.unique(table, axis=0):
        yield tuple(combination.tolist()), np.flatnonzero((table == combination).all(axis=1))


def _arrive(run: Run, key: Hashable, name: str, threads: Array, everyone: Array, relaxed: bool = False) -> Gate:
    """At a barrier for `everyone` that has not exited."""
    if key in run.cluster.barriers.gates:
        _is_open(run, run.cluster.barriers.gates[key])
    gate = run.cluster.barriers.arrive(key, name, threads, len(everyone), relaxed)
    absent = run.absent.pop(gate, everyone)
    if not gate.is_open:
        run.absent[gate] = np.setdiff1d(absent, threads, assume_unique=True)
    return gate


def _is_open(run: Run, gate: Gate) -> bool:
    if gate in run.absent and run.exited[run.absent[gate]].all():
        gate.arrived += len(run.absent.pop(gate))
    return gate.is_open


def _waiting_at(run: Run, gate: Gate, threads: Array, then: Callable[[Gate], None] | None = None) -> Wait:
    def awaited() -> str | None:
        if not _is_open(run, gate):
            return str(gate)
        gate.let_through(run.machine, threads)
        if then:
            then(gate)
        return None

    return Wait(threads, awaited)


def _named_gates(run: Run, numbers: Array, counts: Array | None) -> Iterator[tuple[Gate, Array]]:
    """Counts the active threads in. Gives each gate with its rows: more threads than one takes go to the next."""
    machine, active, barriers = run.machine, run.active, run.cluster.barriers
    sizes = np.full(len(active), machine.cta_threads) if counts is None else counts
    for (cta, number, size), rows in _teams(active // machine.cta_threads, numbers, sizes):
        key, name = (cta, number), f"barrier {number}"
        if number >= NAMED_BARRIERS or size % WARP or not 0 < size <= machine.cta_threads:
            message = f"there is no barrier {number} for {size} threads: a CTA has 16, each for some of its warps"
            raise machine.error(BAD_BARRIER, active[rows[0]], message)
        if counts is None:
            yield _arrive(run, key, name, active[rows], cta * size + np.arange(size)), rows
            continue
        while len(rows):
            room = size - (barriers.gates[key].arrived % barriers.gates[key].expected if key in barriers.gates else 0)
            yield barriers.arrive(key, name, active[rows[:room]], size), rows[:room]
            rows = rows[room:]


def _named_barrier(op: Decoder) -> Step:
    op.maybe("cta")
    op.maybe("aligned")
    action = op.need("sync", "arrive", "red")
    tally, dtype = (op.need("popc", "and", "or"), op.need("u32", "pred")) if action == "red" else ("", "")
    operands = op.operands(3, 4) if tally else op.operands(2) if action == "arrive" else op.operands(1, 2)
    write, read_vote = (op.result(operands.pop(0), dtype), op.source(operands.pop(), "pred")) if tally else (None, None)
    read_number, *read_count = (op.source(operand, "u32") for operand in operands)
    if tally and (tally == "popc") != (dtype == "u32"):
        raise op.malformed(f"a .{tally} is not a .{dtype}")

    def step(run: Run) -> list[Wait]:
        def count_votes(gate: Gate) -> None:
            result = {"popc": np.uint32(gate.ayes), "and": not gate.noes, "or": gate.ayes > 0}[tally]
            if write:
                write(run, Bits(np.full(len(run.active), result)))

        counts = run.known(read_count[0](run), "a barrier's count") if read_count else None
        gates = list(_named_gates(run, run.known(read_number(run), "a barrier's number"), counts))
        if read_vote:
            votes = run.known(read_vote(run), "a vote")
            for gate, rows in gates:
                gate.ayes += int(votes[rows].sum())
                gate.noes += int((~votes[rows]).sum())
        then = count_votes if tally else None
        return [_waiting_at(run, gate, run.active[rows], then) for gate, rows in gates if action != "arrive"]

    return step


def _warp_barrier(op: Decoder) -> Step:
    op.need("sync")
    read = op.source(op.operands(1)[0], "b32")

    def step(run: Run) -> Iterator[Wait]:
        for (warp, mask), rows in _teams(run.active // WARP, run.known(read(run), "a mask of lanes")):
            threads, everyone = run.active[rows], warp * WARP + np.flatnonzero(mask >> np.arange(WARP) & 1)
            if len(strangers := np.setdiff1d(threads, everyone)):
                raise run.machine.error(BAD_BARRIER, strangers[0], f"its mask {mask:#x} does not name itself")
            yield _waiting_at(run, _arrive(run, ("warp", warp, mask), "the warp's barrier", threads, everyone), threads)

    return step


def _cluster_barrier(op: Decoder) -> Step:
    action, ordering = op.need("arrive", "wait"), op.maybe(*ORDERINGS)
    op.maybe("aligned")
    op.operands(0)

    def arrive(run: Run) -> None:
        if again := run.cluster_gates.keys() & set(run.active.tolist()):
            raise run.machine.error(BAD_BARRIER, min(again), "it arrives twice with no barrier.cluster.wait between")
        everyone = np.arange(len(run.exited))
        gate = _arrive(run, "cluster", "the cluster's barrier", run.active, everyone, ordering == "relaxed")
        run.cluster_gates.update(dict.fromkeys(run.active.tolist(), gate))

    def wait(run: Run) -> Iterator[Wait]:
        teams: dict[Gate, list[int]] = {}
        for thread in run.active.tolist():
            if thread not in run.cluster_gates:
                raise run.machine.error(BAD_BARRIER, thread, "it waits with no barrier.cluster.arrive before")
            teams.setdefault(run.cluster_gates.pop(thread), []).append(thread)
        return (_waiting_at(run, gate, np.array(threads)) for gate, threads in teams.items())

    return arrive if action == "arrive" else wait


def shared_addresses(op: Decoder, operand: Operand, size: int) -> Callable[[Run], Array]:
    """Gives each thread's place in the cluster's shared memory."""
    space = op.maybe(*SHARED)
    locate = op.address(operand, space)

    def find(run: Run) -> Array:
        place, *others = run.spaces.places(space, run.active, locate(run), size)
        if others or place.memories[0] is not run.cluster.shared:
            raise run.machine.error(OUT_OF_BOUNDS, run.active[0], "its address must lie in shared memory")
        return place.starts

    return find


def _set_up(op: Decoder) -> Step:
    op.need("b64")
    address, *count = op.operands(2 if op.name == "mbarrier.init" else 1)
    find, read = shared_addresses(op, address, 8), op.source(count[0] if count else 0, "u32")

    def step(run: Run) -> None:
        for (start, arrivals), rows in _teams(find(run), run.known(read(run), "an mbarrier's count")):
            if count:
                run.cluster.barriers.initialise(run.active[rows], start, arrivals)
            else:
                run.cluster.barriers.invalidate(run.active[rows], start)

    return step


def _signal(op: Decoder) -> Step:
    relaxed, (state, address, *count) = op.maybe(*ORDERINGS) == "relaxed", op.operands(2, 3)
    op.maybe(*SCOPES)
    op.maybe("noComplete")
    write, find = op.result(state, op.need("b64")), shared_addresses(op, address, 8)
    read = op.source(count[0] if count else 1, "u32")

    def step(run: Run) -> None:
        barriers, phases = run.cluster.barriers, np.zeros(len(run.active), np.uint64)
        for (start, each), rows in _teams(find(run), run.known(read(run), "a count of arrivals")):
            mbarrier = barriers.find(run.active[rows], start)
            while len(rows):  # threads beyond those that complete a phase count towards the next
                room = max((mbarrier.current.expected - mbarrier.current.arrived) // max(each, 1), 1)
                threads, phases[rows[:room]] = run.active[rows[:room]], mbarrier.phase
                known = run.machine.clocks.release(threads, relaxed and run.machine.strict)
                barriers.signal(mbarrier, threads, each * len(threads), known)
                rows = rows[room:]
        write(run, Bits(phases))

    return step


def _wait(op: Decoder) -> Step:
    """`try_wait` suspends its threads, as the device may. `test_wait` answers at once."""
    by_parity, suspends = op.maybe("parity"), op.name == "mbarrier.try_wait"
    for choices in (ORDERINGS, SCOPES):
        op.maybe(*choices)
    op.need("b64")
    done, address, phase, *_ = op.operands(3, 3 + suspends)
    write, find = op.result(done, "pred"), shared_addresses(op, address, 8)
    read = op.source(phase, "u32" if by_parity else "b64")

    def waiting(run: Run, mbarrier: Mbarrier, threads: Array, parity: int) -> Wait:
        def awaited() -> str | None:
            passed = run.cluster.barriers.try_wait(mbarrier, threads, parity)
            if suspends and not passed:
                return f"phase {mbarrier.phase} of {mbarrier.current}"
            return write(run, Bits(np.full(len(threads), passed)))

        return Wait(threads, awaited, lambda: write(run, Bits(np.zeros(len(threads), bool))))

    def step(run: Run) -> Iterator[Wait]:
        for (start, parity), rows in _teams(find(run), run.known(read(run), "a phase") & 1):
            yield waiting(run, run.cluster.barriers.find(run.active[rows], start), run.active[rows], parity)

    return step


def _fence(op: Decoder) -> Step:
    op.operands(0)
    if op.maybe("proxy"):
        covers_shared = op.need("async", "alias") == "async" and op.maybe("global", *SHARED) != "global"
        return lambda run: run.machine.clocks.proxy_fence(run.active) if covers_shared else None
    for choices in (ORDERINGS, (*SCOPES, "gl")):
        op.maybe(*choices)
    for_all_memory = not op.maybe("mbarrier_init")

    def step(run: Run) -> None:
        run.fenced |= for_all_memory
        run.machine.clocks.fence(run.active)

    return step


BUILDERS: dict[str, Builder] = {
    **dict.fromkeys(("bar", "barrier"), _named_barrier),
    "bar.warp": _warp_barrier,
    "barrier.cluster": _cluster_barrier,
    **dict.fromkeys(("mbarrier.init", "mbarrier.inval"), _set_up),
    "mbarrier.arrive": _signal,
    **dict.fromkeys(("mbarrier.try_wait", "mbarrier.test_wait"), _wait),
    **dict.fromkeys(("fence", "membar"), _fence),
}
