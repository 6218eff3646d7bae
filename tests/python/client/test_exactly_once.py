"""Random histories, with a request or a reply lost at every point of each, beside a simple model of a cache."""

import contextlib
import itertools
import random
from functools import partial

import pytest
from proxy import LaneProxy, Proxy
from support import lengths, level, levels

import attnd
from attnd import Row

FREE_PAGES = 24
POOL = {"pages": FREE_PAGES, "scheduler_pages": 0}
TOO_MANY = 16 * FREE_PAGES + 1  # tokens


class Model:
    """Each sequence is two lists of values. A call returns what a cache's does, or its refusal's reason."""

    def __init__(self):
        self.held = {}
        self.failed = set()  # appends whose refusal the caller has not seen yet

    def step(self, rows, value, layer):
        positions = [self._length(row, layer) if row.position is None else row.position for row in rows]
        if reason := self._refusal(rows, positions, layer):
            self.failed.update((row.sequence, layer) for row in rows)
            return reason
        means = []
        for row, position in zip(rows, positions, strict=True):
            values = self.held.setdefault(row.sequence, [[], []])[layer]
            values[position:] = [value] * row.tokens
            means += [sum(values[:end]) / end for end in range(position + 1, len(values) + 1)]
        return pytest.approx(means, rel=0.01), [value] * len(means)

    def fork(self, source, targets):
        if source not in self.held:
            return "no-sequence"
        if self.held.keys() & targets:
            return "sequence-exists"
        self.held |= {target: [list(values) for values in self.held[source]] for target in targets}

    def release(self, sequences):
        self.held = {sequence: layers for sequence, layers in self.held.items() if sequence not in sequences}

    def truncate(self, cuts):
        [(sequence, length)] = cuts.items()
        if sequence not in self.held:
            return "no-sequence"
        if length > len(self.held[sequence][0]):
            return "bad-position"
        del self.held[sequence][0][length:]

    def _length(self, row, layer):
        return len(self.held.get(row.sequence, [[], []])[layer])

    def _refusal(self, rows, positions, layer):
        if any(row.position is None and (row.sequence, layer) in self.failed for row in rows):
            return "bad-position"
        if any(row.sequence not in self.held and position for row, position in zip(rows, positions, strict=True)):
            return "no-sequence"
        for row, position in zip(rows, positions, strict=True):
            if position > self._length(row, layer) or (position < self._length(row, layer) and not row.rewind):
                return "bad-position"
        return "no-pages" if any(row.tokens == TOO_MANY for row in rows) else None


def make_history(seed):
    """Calls, and bursts of steps that are all submitted before the first is waited for."""
    rng, values = random.Random(seed), itertools.count(1)

    def row(sequence):
        position = rng.choice([None] * 5 + [0, 1, 2])
        return Row(
            sequence,
            position,
            rng.choice([1] * 12 + [2, 17] * 3 + [TOO_MANY]),
            position is not None and rng.random() < 0.8,
        )

    def step():
        return [row(each) for each in rng.sample(range(3), rng.randint(1, 2))], next(values), rng.choice([0, 0, 1])

    calls = {
        "steps": lambda: [step() for _ in range(rng.choice([1, 4]))],
        "fork": lambda: (rng.randrange(3), [rng.randrange(5)]),
        "release": lambda: ([rng.randrange(3)],),
        "truncate": lambda: ({rng.randrange(3): rng.randrange(3)},),
    }
    return [(kind, calls[kind]()) for kind in ["steps", *rng.choices(list(calls), [5, 2, 1, 1], k=7)]]


def answer_of(call):
    try:
        answer = call()
    except attnd.Refused as refused:
        return refused.reason
    return (answer.out[:, 0, 0].tolist(), answer.v_rd[:, 1, 0].tolist()) if isinstance(answer, attnd.Outputs) else None


def tensors(rows, value):
    return level(value, count=sum(row.tokens for row in rows))


def play(cache, history, repeated, is_pipelined):
    """`repeated` makes a call as a user would, who repeats it if the daemon was unreachable. Returns all answers."""
    model, answers = Model(), []
    for kind, arguments in history:
        if kind != "steps":
            got = [repeated(partial(answer_of, partial(getattr(cache, kind), *arguments)))]
            want = [getattr(model, kind)(*arguments)]
        elif is_pipelined:
            pending = [cache.submit(rows, *tensors(rows, value), layer=layer) for rows, value, layer in arguments]
            got, want = [answer_of(each.result) for each in pending], [model.step(*each) for each in arguments]
        else:
            got, want = [], []
            for rows, value, layer in arguments:
                step = partial(cache.append_attend, rows, *tensors(rows, value), layer=layer)
                got.append(repeated(partial(answer_of, step)))
                want.append(model.step(rows, value, layer))
                model.failed.clear()
        model.failed.clear()
        assert got == want
        answers += want
    assert repeated(partial(lengths, cache)) == {each: list(map(len, layers)) for each, layers in model.held.items()}
    return model, answers


class Losses:
    """Loses one request or reply, and the next few that it is asked about."""

    def __init__(self, first, count):
        self.lost = range(first, first + count)
        self.events = itertools.count()

    def __call__(self, method, stage):
        return next(self.events) in self.lost


def repeated(call):
    for _ in range(3):
        with contextlib.suppress(attnd.Unreachable):
            return call()
    return call()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("way", ["alone", "pipelined", "given up", "lane", "lane, given up", "cluster"])
def test_a_loss_at_any_point_changes_nothing(shared_daemon, way, seed):
    history = make_history(f"{way} {seed}")
    heads = 1 if way == "cluster" else 2
    daemon, other = (shared_daemon(each, kv_heads=heads, lane_size="4MiB", **POOL) for each in ("lossy", "other"))
    gives_up = way.endswith("given up")
    with Proxy(daemon.address) as proxy, contextlib.closing(LaneProxy(proxy, daemon.lane)) as lane:
        address = [other.address, proxy.address] if way == "cluster" else proxy.address
        settings = {"lane": lane.path if "lane" in way else None, "reconnect_timeout": 0 if gives_up else 30}
        for point in itertools.count():
            proxy.lose()
            cache = attnd.connect(address, name="me", **settings)
            proxy.losses, proxy.loses = 0, Losses(point, 1 + point % 3)
            model, _ = play(
                cache, history, repeated if gives_up else lambda call: call(), way in ("pipelined", "lane", "cluster")
            )
            losses, proxy.loses = proxy.loses, lambda *_: False
            assert {each: [levels(cache, each, layer=layer) for layer in (0, 1)] for each in model.held} == model.held
            proxy.loses = losses
            repeated(cache.close)
            proxy.lose()
            with attnd.connect(daemon.address, name="bystander") as bystander:
                assert [each.name for each in bystander.list_names()] == ["bystander"]
                assert bystander.describe().cache.free_pages == FREE_PAGES
            if not proxy.losses:
                break
    assert point > 20


def test_the_histories_have_every_kind_of_refusal_and_an_engine_agrees():
    reasons = set()
    for seed in range(40):
        with attnd.Engine(backend="cpu", layers=2, kv_heads=2, head_dim=64, **POOL) as engine:
            _, answers = play(engine, make_history(seed), lambda call: call(), is_pipelined=False)
        reasons.update(answer for answer in answers if isinstance(answer, str))
    assert reasons == {"no-sequence", "sequence-exists", "bad-position", "no-pages"}
