"""How a batch of trajectories is shared out over a processor, and whether that beats torch."""

from typing import NamedTuple

from .graph import Graph, Value
from .native import Processor

# Enough to hide what an instruction costs, while several registers still fit the first cache.
_PACKS_IN_A_REGISTER = 64


class Size(NamedTuple):
    """What one evaluation of f costs for one trajectory."""

    instructions: int
    slots: int  # summed over the instructions
    widest: int
    state_width: int
    multiplications: int  # in matrix products
    matrix_entries: int
    has_kinks: bool


class Tiling(NamedTuple):
    on_gpu: bool
    batch: int
    tile: int  # trajectories that run together
    tasks: int
    threads: int  # in a GPU block
    shared_bytes: int  # that a GPU block may use
    lanes: int  # numbers in a pack
    stash_rows: int  # outer products that become one matrix product


def measure(graph: Graph) -> Size:
    values = graph.needed_for([graph.state, graph.result])
    products = [(value.width, value.matrix) for value in values if value.matrix]
    return Size(
        len(values),
        sum(value.width for value in values),
        max(value.width for value in values),
        graph.state.width,
        sum(width * matrix.columns for width, matrix in products),
        sum(matrix.rows * matrix.columns for _, matrix in products),
        bool(graph.kinks or graph.switches),
    )


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _cpu_cycles(size: Size, tile: int, lanes: int, item_bytes: int) -> float:
    """A rough count for one evaluation of one tile. Only the comparison between tiles matters."""
    history = 40  # for a pack of the state
    if tile == 1:
        streamed = size.matrix_entries * item_bytes
        per_pack = 1 if streamed < 32e3 else 1.5 if streamed < 400e3 else 4
        packs = (size.slots + per_pack * size.multiplications) / lanes
        return 20 * size.instructions + packs + history * _ceil_div(size.state_width, lanes)
    per_product = 0.5 if tile > lanes else 0.65
    resident = tile * (item_bytes * size.slots + 800 * size.state_width)
    spill = 1 if resident < 700e3 else 2 if resident < 8e6 else 4
    per_pack = per_product * size.multiplications + spill * (
        size.slots + history * size.state_width
    )
    return (
        40 * size.instructions + 4 * tile * min(size.state_width, lanes) + per_pack * tile / lanes
    )


def _tile_for_cpu(size: Size, batch: int, processor: Processor, item_bytes: int) -> Tiling:
    lanes = processor.vector_bytes // item_bytes

    def cycles(tile: int) -> float:
        rounds = _ceil_div(_ceil_div(batch, tile), processor.workers)
        return rounds * _cpu_cycles(size, tile, lanes, item_bytes)

    tiles = [1, lanes, 2 * lanes]
    # A tiny system's time goes on overheads. But adaptive steps meet every kink of their tile.
    if size.multiplications <= 256 and not size.has_kinks:
        tiles += [packs * lanes for packs in (4, 8) if packs * size.state_width <= 12]
    return for_cpu(min(tiles, key=cycles), batch, processor, item_bytes)


def for_cpu(tile: int, batch: int, processor: Processor, item_bytes: int) -> Tiling:
    lanes = processor.vector_bytes // item_bytes
    tasks = min(_ceil_div(batch, tile), processor.workers)
    return Tiling(False, batch, tile, tasks, 1, 0, lanes, 64 if tile == 1 else 128)


def across_points(size: Size, points: int, processor: Processor, item_bytes: int) -> Tiling | None:
    """For one trajectory on the CPU: a tile whose lanes take that many points, if that pays."""
    lanes = processor.vector_bytes // item_bytes
    without_history = size._replace(state_width=0)
    one, together = (_cpu_cycles(without_history, tile, lanes, item_bytes) for tile in (1, lanes))
    if _ceil_div(points, lanes) * (together + 2 * lanes * size.state_width) > points * one:
        return None
    return Tiling(False, 1, lanes, 1, 1, 0, lanes, 1)


def for_phase(steps: list[Value], widest: int, lanes: int) -> Tiling:
    """For a phase of an f on a graph, whose rows and tasks are counted when it is launched."""
    tile = 2 * lanes if any(step.matrix for step in steps) else lanes
    while 2 * tile * widest <= _PACKS_IN_A_REGISTER * lanes and tile < 16 * lanes:
        tile *= 2
    return Tiling(False, 1, tile, 1, 1, 0, lanes, 128)


def _tile_for_gpu(size: Size, batch: int, processor: Processor, item_bytes: int) -> Tiling:
    # Every multiprocessor gets two blocks before tiles grow, and a tile's registers stay shared.
    tile = 1
    while (
        _ceil_div(batch, tile) > 2 * processor.workers
        and tile < 256
        and 2 * tile * size.slots * item_bytes < processor.shared_bytes // 4
    ):
        tile *= 2
    tiles = _ceil_div(batch, tile)
    work = max(size.widest * tile, size.multiplications * tile // 16)
    threads = min(256, max(32, 1 << (work - 1).bit_length()))
    resident = 1 if tiles <= processor.workers else 2
    shared_bytes = processor.shared_bytes // resident - 1024 * (resident - 1)
    tasks = min(tiles, 4 * processor.workers)
    return Tiling(True, batch, tile, tasks, threads, shared_bytes, 1, 32)


def choose(size: Size, batch: int, processor: Processor, item_bytes: int) -> Tiling:
    return (_tile_for_gpu if processor.on_gpu else _tile_for_cpu)(
        size, batch, processor, item_bytes
    )


def torch_is_faster(size: Size, tiling: Tiling, processor: Processor, item_bytes: int) -> bool:
    """Whether f is so large that calling it wins: torch spreads even one trajectory over the whole
    processor, and its largest matrix products are better than ours."""
    rounds = _ceil_div(_ceil_div(tiling.batch, tiling.tile), processor.workers)
    work = size.multiplications + 8 * size.slots
    if tiling.on_gpu:
        ours = rounds * max(tiling.tile, 4) * work / 40
        theirs = 100e3 + 10e3 * size.instructions + tiling.batch * work / 60 / processor.workers
    else:
        ours = rounds * _cpu_cycles(size, tiling.tile, tiling.lanes, item_bytes)
        theirs = 30e3 + 5e3 * size.instructions + ours * tiling.tasks / processor.workers
    return theirs < ours


def torch_is_faster_on_graph(size: Size, nodes: int, processor: Processor, item_bytes: int) -> bool:
    """So it is where wide layers work on too few nodes to give every thread a tile."""
    lanes = processor.vector_bytes // item_bytes
    tasks = min(_ceil_div(nodes, 2 * lanes), processor.workers)
    tiling = Tiling(False, nodes, 2 * lanes, tasks, 1, 0, lanes, 1)
    products = size._replace(slots=0, state_width=0)
    return torch_is_faster(products, tiling, processor, item_bytes) and tasks < processor.workers
