"""Paged attention: one FlashAttention-style loop for decode, prefill and any mix of them.

A call is two launches, which `launches.py` builds:

1. `plan.plan_attention` checks the batch, cuts the queries into tiles and their keys into splits, and groups the splits
   into work items.
2. `kernel.attend_splits` runs the online softmax (`softmax.py`, `state.py`) over each split, and writes the output and
   the log-sum-exp (LSE). A *reader* (`reader.py`) does its two GEMMs, QK and PV, for one layout of pages: `sheets.py`
   for Octavo's own, and `strides.py` for any that strides can describe.

`arguments.py` defines the words and records that these share, and `scratch.py` lays out a thread's working memory.
`attention_mass.py` is a third launch for `attention_scores`, and `merging.py` is the separate op `merge_states`.
"""
