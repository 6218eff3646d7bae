"""attnd.paged, with tensors on the backend's own device."""

from types import SimpleNamespace

import pytest
import torch
from support import BACKEND, assert_close, assert_equal, attend, draw

import attnd
from attnd.paged import append_attend, build_attn


def make_pool(rows=3, entries=40, page=16, n_q=8, n_kv=2, hd=128):
    torch.manual_seed(0)
    pages = rows * entries + 5
    k, v = (0.5 * torch.randn(2, pages, n_kv, page, hd)).bfloat16().to(BACKEND)
    table = torch.randperm(pages)[: rows * entries].view(rows, entries).int().to(BACKEND)
    return SimpleNamespace(k=k, v=v, table=table), SimpleNamespace(page=page, n_q=n_q, n_kv=n_kv, hd=hd)


def inputs(cfg, positions):
    tensors = draw(abs(sum(positions)), len(positions), cfg.n_q, cfg.n_kv, cfg.hd)
    pos = torch.tensor(positions, dtype=torch.int32, device=BACKEND)
    return *(torch.tensor(tensor, device=BACKEND).bfloat16() for tensor in tensors), pos


def check_step(handle, pool, cfg, positions):
    """Also writes the new tokens to `pool`, which the handle has only copied."""
    q, k_new, v_new, pos = inputs(cfg, positions)
    out, k_rd, v_rd = append_attend(handle, q, k_new, v_new, pos)
    assert {(tensor.dtype, tensor.device) for tensor in (out, k_rd, v_rd)} == {(torch.float32, q.device)}
    assert_equal(k_rd, k_new.flatten(1))
    assert_equal(v_rd, v_new.flatten(1))
    assert out.shape == (len(positions), cfg.n_q * cfg.hd)
    for row, position in enumerate(positions):
        pages = pool.table[row, : position // cfg.page + 1].long()
        slot = (pages[-1], slice(None), position % cfg.page)
        pool.k[slot], pool.v[slot] = k_new[row], v_new[row]
        k, v = (side[pages].transpose(1, 2).flatten(0, 1)[: position + 1] for side in (pool.k, pool.v))
        assert_close(out[row].view(1, cfg.n_q, -1), attend(q[[row]], k, v)[0])


@pytest.mark.parametrize(
    "shape", [{}, {"page": 1, "entries": 640}, {"page": 24, "hd": 80}, {"page": 512, "entries": 4, "n_q": 2}], ids=str
)
def test_any_position_that_the_table_covers_is_right(shape):
    pool, cfg = make_pool(**shape)
    handle = build_attn(None, pool, cfg, 600)
    last = pool.table.shape[1] * cfg.page - 1
    for positions in [500, 501, 502], [501, 502, 503], [0, last, 127], [last, 128, 1], [502, 15, 16]:
        check_step(handle, pool, cfg, positions)
    handle.close()
    with pytest.raises(attnd.StaleHandle):
        append_attend(handle, *inputs(cfg, [0, 0, 0]))


def test_mappings_shared_prefixes_padded_tables_and_nan_in_unused_slots():
    pool, cfg = make_pool()
    pool.table[1, :4] = pool.table[0, :4]
    pool.table[2, 10:] = -1
    for side in pool.k, pool.v:
        side[pool.table[0, 20].long(), :, 3:] = side[pool.table[0, 21:].long()] = torch.nan
    handle = build_attn({}, vars(pool), vars(cfg), 640)
    check_step(handle, pool, cfg, [323, 64, 159])
    with pytest.raises(attnd.BadPosition, match=r"pos\[2\].* 0 to 159"):
        append_attend(handle, *inputs(cfg, [324, 65, 160]))
        handle.check()


@pytest.mark.parametrize("stray", [-1, 640, 2**31 - 1])
def test_a_position_outside_the_table_writes_nothing_and_is_reported_once(stray):
    pool, cfg = make_pool(rows=1)
    handle = build_attn(None, pool, cfg, 640)
    with pytest.raises(attnd.BadPosition, match=r"pos\[0\]"):
        q, k_new, v_new, pos = inputs(cfg, [stray])
        append_attend(handle, q, k_new * torch.nan, v_new * torch.nan, pos)[0].cpu()
        append_attend(handle, *inputs(cfg, [5]))
    check_step(handle, pool, cfg, [639])
    handle.check()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda pool, cfg: delattr(cfg, "hd"), "cfg has no 'hd'"),
        (lambda pool, cfg: setattr(cfg, "n_q", 3), "n_q 3"),
        (lambda pool, cfg: setattr(cfg, "page", 8), "kv_cache.k is"),
        (lambda pool, cfg: setattr(pool, "v", pool.v.float()), "kv_cache.v is torch.float32"),
        (lambda pool, cfg: setattr(pool, "table", pool.table[0]), "kv_cache.table is"),
        (lambda pool, cfg: pool.table[1, 3].fill_(125), r"table\[1\] has page 125"),
        (lambda pool, cfg: pool.table[1, 3].fill_(-1), r"table\[1\] has page -1"),
    ],
)
def test_a_bad_pool_is_named(spoil, cause):
    pool, cfg = make_pool()
    spoil(pool, cfg)
    with pytest.raises(attnd.Malformed, match=cause):
        build_attn(None, pool, cfg, 640)


def test_bad_arguments_are_named():
    pool, cfg = make_pool()
    handle = build_attn(None, pool, cfg, 640)
    q, k, v, pos = inputs(cfg, [1, 2, 3])
    for arguments, cause in [
        ((q, k, v, pos.long()), "pos is torch.int64"),
        ((q, k, v, pos[:2]), r"must be torch.int32 \[3\]"),
        ((q, k, v, [1, 2, 3]), "pos must be a tensor"),
        ((q[:, :4], k, v, pos), "q.shape"),
        ((q, k[:2], v, pos), r"k.shape\[0\] is 2"),
        ((q, None, None, pos), "k_new must be a tensor"),
    ]:
        with pytest.raises(attnd.Malformed, match=cause):
            append_attend(handle, *arguments)
