import numpy as np
from support.numbers import assert_same_bits, normal

from octavo.cpu.kv import transfer
from octavo.cpu.kv.batches import Member, PackedBatch
from octavo.cpu.kv.pages import PageFormat, SheetPages, StoreShape
from octavo.cpu.runtime.pool import run
from octavo.formats import BF16


def write(pages, table, k, v):
    written = np.zeros(1, np.int64)
    batch = PackedBatch([Member(number=0, length=len(k), tokens=len(k), table=np.int32(table), written=written)])
    run(transfer.launches(pages, batch, 0, (k, v), writing=True))
    return batch


def test_a_sheet_is_laid_out_for_the_pair_dot():
    shape = StoreShape(layers=1, pages=1, heads=1, key_dim=8, value_dim=16, page_size=64)
    pages = SheetPages(shape, PageFormat(BF16, BF16))
    k, v = normal(64, 1, 8, dtype="bf16"), normal(64, 1, 16, dtype="bf16")
    write(pages, [0], k, v)
    keys, values = np.split(pages.page(0)[0].ravel().view(BF16.dtype), [k.size])
    assert_same_bits(keys.reshape(4, 64, 2), k.reshape(64, 4, 2).transpose(1, 0, 2))  # [dim / 2][token][2]
    assert_same_bits(values.reshape(32, 16, 2), v.reshape(32, 2, 16).transpose(0, 2, 1))  # [token / 2][dim][2]
