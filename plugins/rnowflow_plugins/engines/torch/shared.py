"""Continuous batching with shared prompts: admit what fits, decode a token, drop what has finished."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rnowflow.modeling import Policy, positions_of
from rnowflow_plugins.engines.generation import Generation
from rnowflow_plugins.engines.torch.cache import Cache, Shape, Step, round_up
from rnowflow_plugins.engines.torch.drawing import draw
from rnowflow_plugins.engines.torch.prefill import Prefix, prefill
from rnowflow_plugins.engines.torch.turns import KeptTurns

_PREFILL_TOKENS = 4096
_MIN_WIDTH = 64
_ROWS_AT_A_TIME = 8
_WIDENING = 1.5
_KEPT_SHARE = 0.25  # of the cache, for finished turns that will be continued


@dataclass(eq=False)
class _Prompt:
    tokens: tuple[int, ...]
    row: int
    logits: Tensor
    kept: Prefix | None = None
    """The copy that its finished turns share."""


@dataclass(eq=False)
class _Running:
    generation: Generation
    prompt: _Prompt
    position: int
    """That of its newest token, which is never in the cache."""
    history: int
    """How many of its own tokens are from earlier turns."""
    length: int
    """How many of its own tokens are in the cache."""


@dataclass(eq=False)
class _Entrant:
    generation: Generation
    context: Prefix

    @property
    def turn(self) -> Prefix | None:
        """The finished turn that it goes on from."""
        return self.context.root

    @property
    def history(self) -> int:
        return len(self.context.tokens) - len(self.context.prompt.tokens)


class SharedDecoder:
    """The rows of both stores are kept dense, in the order of `_prompts` and `_running`."""

    def __init__(self, policy: Policy, max_sequences: int, cache: Cache) -> None:
        self._policy = policy
        self._max_sequences = max_sequences
        self._cache = cache
        self._waiting: deque[Generation] = deque()
        self._running: list[_Running] = []
        self._prompts: list[_Prompt] = []
        self._kept = KeptTurns(_KEPT_SHARE * cache.capacity)
        self._steps_waited = 0
        cache.clear()

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    @torch.inference_mode()
    def step(self, arrived: Sequence[Generation]) -> list[Generation]:
        """Advance by a prefill or by one token, and return the generations that are over."""
        self._waiting += arrived
        if not self._admit() and self._running:
            self._decode()
        over = [running for running in self._running if running.generation.over]
        self._release(over)
        return [running.generation for running in over]

    def _admit(self) -> bool:
        if not self._waiting or self._gathers_turns() or not (entrants := self._choose()):
            return False
        self._steps_waited = 0
        resident = {prompt.tokens: prompt for prompt in self._prompts}
        incoming = {one.context.prompt.tokens: one.context.prompt for one in entrants}
        incoming = {tokens: prefix for tokens, prefix in incoming.items() if tokens not in resident}
        history = max(one.history for one in entrants)
        self._reserve(*self._shapes([*map(len, incoming)], len(entrants), history))

        turns = [one.context for one in entrants if one.turn]
        if fresh := [*(prefix for prefix in incoming.values() if not len(prefix.states)), *turns]:
            read = self._cache.prompts.read
            known = [Prefix(one.tokens, read(one.row, len(one.tokens))) for one in self._prompts]
            prefill(self._policy, fresh, [*known, *self._kept.roots])
        for tokens, prefix in incoming.items():
            resident[tokens] = prompt = _Prompt(tokens, len(self._prompts), prefix.logits)
            self._cache.prompts.write(prompt.row, prefix.states)
            self._prompts.append(prompt)

        logits = []
        for one in entrants:
            prompt, position = resident[one.context.prompt.tokens], positions_of(one.context.tokens)[-1]
            if one.turn:
                prompt.kept = one.turn.root
                self._cache.own.write(len(self._running), one.turn.states)
                self._cache.own.write(len(self._running), one.context.states, one.context.start - one.turn.start)
            logits.append(one.context.logits if one.turn else prompt.logits)
            self._running.append(_Running(one.generation, prompt, position, one.history, one.history))
        draw([one.generation for one in entrants], torch.stack(logits))
        return True

    def _gathers_turns(self) -> bool:
        """Later turns trickle in, and a prefill stalls everyone. They wait until that has cost them as much."""
        self._steps_waited += len(self._waiting)
        too_soon = self._steps_waited < self._cache.prefill_cost * len(self._running)
        return too_soon and self._kept.continued_by(self._waiting[0].request.prompt) is not None

    def _choose(self) -> list[_Entrant]:
        """Take from the head of the queue what fits in the batch, the cache and one prefill."""
        entrants: list[_Entrant] = []
        prompts = {prompt.tokens for prompt in self._prompts}
        incoming: list[int] = []
        history = work = 0
        while self._waiting and len(self._running) + len(entrants) < self._max_sequences:
            if not self._waiting[0].abandoned:
                one = self._entrant(self._waiting[0])
                prompt = one.context.prompt.tokens
                lengths = [] if prompt in prompts else [len(prompt)]
                cost = len(one.context.tokens) - len(one.turn.tokens) if one.turn else sum(lengths)
                history = max(history, one.history)
                # Room for the running to double, or a newcomer would be evicted as soon as it had been prefilled.
                shapes = self._shapes([*incoming, *lengths], len(entrants) + 1, history, growth=2)
                if (not self._fits(*shapes) and (self._running or entrants)) or (cost and work > _PREFILL_TOKENS):
                    break
                if one.turn:
                    self._kept.remove(one.turn)
                entrants.append(one)
                prompts.add(prompt)
                incoming += lengths
                work += cost
            self._waiting.popleft()
        return entrants

    def _entrant(self, generation: Generation) -> _Entrant:
        context = (*generation.request.prompt, *generation.tokens)
        return _Entrant(generation, Prefix(context, root=self._kept.continued_by(context)))

    def _decode(self) -> None:
        while not self._fits(*(shapes := self._shapes())) and len(self._running) > 1:
            # The evicted sequence keeps its tokens and its noise, and later goes on from a longer prompt.
            evicted = min(self._running, key=lambda running: running.length)
            self._release([evicted])
            self._waiting.appendleft(evicted.generation)
        self._reserve(*shapes)
        running = self._running
        step = Step(
            tokens=[one.generation.tokens[-1] for one in running],
            positions=[one.position for one in running],
            prompt_of=[one.prompt.row for one in running],
            own_lengths=[one.length for one in running],
            prompt_lengths=[len(prompt.tokens) for prompt in self._prompts],
        )
        draw([one.generation for one in running], self._cache.decode(step))
        for one in running:
            one.position += 1
            one.length += 1

    def _release(self, leaving: Sequence[_Running]) -> None:
        """Fill each gap with the last row, so that no finished sequence is ever computed."""
        if not leaving:
            return
        own, prompts = self._cache.own, self._cache.prompts
        for one in leaving:
            if one.generation.request.continues and one.generation.ended:
                self._keep(one, self._running.index(one))
        for row in sorted(map(self._running.index, leaving), reverse=True):
            last = self._running.pop()
            if row < len(self._running):
                own.write(row, own.read(len(self._running), last.length))
                self._running[row] = last

        used = {one.prompt for one in self._running}
        awaited = self._waiting[0].request.prompt if self._waiting else None
        for prompt in reversed(self._prompts.copy()):
            if prompt not in used and prompt.tokens != awaited:
                moved = self._prompts.pop()
                if moved is not prompt:
                    prompts.write(prompt.row, prompts.read(moved.row, len(moved.tokens)))
                    self._prompts[prompt.row], moved.row = moved, prompt.row
        if not (self._prompts or self._kept.tokens):  # the learner needs the memory next
            self._cache.clear()

    def _keep(self, one: _Running, row: int) -> None:
        prompt = one.prompt
        if prompt.kept is None:
            states = self._cache.prompts.copy(prompt.row, len(prompt.tokens))
            prompt.kept = Prefix(prompt.tokens, states, logits=prompt.logits)
        tokens = (*one.generation.request.prompt, *one.generation.tokens[:-1])
        self._kept.add(Prefix(tokens, self._cache.own.copy(row, one.length), prompt.kept))

    def _shapes(
        self, new_prompts: Sequence[int] = (), new_rows: int = 0, history: int = 0, growth: int = 1
    ) -> tuple[Shape, Shape]:
        """What the stores need for every sequence's next token. Widths are rounded up, so they seldom change."""
        lengths = [*(len(prompt.tokens) for prompt in self._prompts), *new_prompts]
        history = max([history, *(one.history for one in self._running)])
        sampled = max((one.length - one.history for one in self._running), default=0)
        width = round_up(history, _MIN_WIDTH) + growth * max(_MIN_WIDTH, 1 << sampled.bit_length())
        prompts = Shape(len(lengths), round_up(max(lengths), _MIN_WIDTH))
        return prompts, Shape(len(self._running) + new_rows, width)

    def _reserve(self, prompts: Shape, own: Shape) -> None:
        """Resizing copies a store, so one that is large enough stays as it is, unless the room is needed."""
        present = self._cache.prompts.shape, self._cache.own.shape
        if present[0].holds(prompts) and present[1].holds(own):
            return
        rows, width = present[1]
        if own.width > width:  # by a share at least, or a long history would be copied again for each turn
            width = max(own.width, round_up(int(_WIDENING * width), _MIN_WIDTH))
        roomy = (
            present[0] if present[0].holds(prompts) else prompts,
            Shape(max(rows, round_up(own.rows, _ROWS_AT_A_TIME)), width),
        )
        self._cache.resize(*(roomy if self._fits(*roomy) else (prompts, own)))

    def _fits(self, prompts: Shape, own: Shape) -> bool:
        return prompts.size + own.size + self._kept.tokens <= self._cache.capacity
