"""The memory of a search, and its two ways to run: in a plan, or around a step in Python."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lodtensor.jit import arrays
from lodtensor.jit.arrays import Array
from lodtensor.jit.cpu import search
from lodtensor.jit.cpu.frame import ENTRY_BYTES
from lodtensor.jit.cpu.machine import WORD
from lodtensor.jit.plan import Buffer, DType, Launch, Scan, View
from lodtensor.jit.planned import Operand, Planned
from lodtensor.jit.planner import INT64, THREADS
from lodtensor.jit.sizes import Dim, least, most

FLOAT64 = np.dtype(np.float64)
MOST_ROWS, LEAST_ROWS = 96, 6  # of hypotheses, for one thread


class Settings(NamedTuple):
    end: int  # or -1
    max_length: Dim
    beam_size: int  # 0 for one hypothesis with no score
    candidates: int  # how many of the best continuations a step looks at
    vocabulary: int


class Search:
    """`starts`, `knob` and `draws` are on the host, or planned. `dtype` is that of the scores."""

    def __init__(
        self,
        settings: Settings,
        dtype: DType,
        starts: Array,
        knob: Array,
        draws: Array | None = None,
    ) -> None:
        self.settings, self.size = settings, max(settings.beam_size, 1)
        batch, size, limit = starts.shape[0], self.size, settings.max_length
        self.parts: Dim = 1
        beams: Dim = batch
        if type(starts) is Planned:
            self.parts = most(1, least(THREADS, batch, batch * size // LEAST_ROWS))
            beams = least(batch, self.parts * max(MOST_ROWS // size, 1))

        def empty(*shape: Dim, dtype: DType = INT64) -> Array:
            return arrays.empty(starts, shape, dtype)

        self.counts = arrays.zeros(starts, (beams, search.COUNT_WORDS))
        self.parents, self.tokens = empty(beams * size), empty(beams * size)
        self.scores = empty(beams * size, settings.vocabulary, dtype=dtype)
        self.ids, self.likelihoods = empty(batch, size, limit), empty(batch, size, dtype=dtype)
        self.lengths = arrays.zeros(starts, (batch, size))
        self.arguments: tuple[Operand, ...] = (
            *(0, settings.end, settings.beam_size, knob.reshape(1), starts),
            empty(batch, 0, dtype=FLOAT64) if draws is None else draws,
            *(arrays.zeros(starts, (1,)), self.counts),
            *(
                empty(beams, 2, size, dtype=FLOAT64),
                empty(beams, size, 3),
                empty(beams, limit, size),
            ),
            *(empty(self.parts, settings.candidates, dtype=each) for each in (FLOAT64, INT64)),
            *(empty(beams * size + 1, ENTRY_BYTES // WORD), self.parents, self.tokens, self.scores),
            *(self.ids, self.lengths, self.likelihoods),
        )

    def steps(self) -> Iterator[tuple[Array, Array]]:
        """The rows that are running, and their sources. The caller fills in their `scores`."""
        while True:
            search.search(1, *self.arguments)
            rows = np.flatnonzero(np.arange(self.size) < self.counts[:, search.LIVE, None])
            if not len(rows):
                return
            yield rows, self.counts[rows // self.size, search.SOURCE]

    def take_over(self, given: Planned, scores: Array) -> None:
        """Replace the scan just planned, one step from `given` to `scores`, by the whole search."""
        planner = given.planner
        scan, rows = planner.instructions.pop(), self.tokens.shape[0]
        assert isinstance(scan, Scan)
        own: dict[Buffer, View] = {
            given.where.buffer: planner.array(self.tokens).reshape(rows, 1).where,
            planner.array(scores).where.buffer: planner.array(self.scores).where,
        }
        scan = scan.moved(lambda view: own.get(view.buffer, view))
        planner.launch(search.search, self.parts, self.arguments, 0)
        launch = planner.instructions[-1]
        assert isinstance(launch, Launch)
        launch.scan = dataclasses.replace(scan, batch=rows, rows=self.ids.size)

    def results(self) -> list[Array]:
        """The ids, scores and two levels of offsets, in arrays that may be longer than those."""
        (batch, size), limit = self.lengths.shape, self.settings.max_length
        offsets = [arrays.empty(self.ids, (count + 1,)) for count in (batch, batch * size)]
        ids, scores = self.ids.reshape(self.ids.size), self.likelihoods.reshape(batch * size)
        search.close_up(1, self.lengths, limit, ids, scores, *offsets)
        return [ids, scores, *offsets]
