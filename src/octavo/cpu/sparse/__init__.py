"""Sparse decode's page selection, which runs before attention and hands it a batch with only the selected pages.

`launches.py` builds up to five launches, and `arguments.py` defines the words and records that they share.

1. `plan.plan_selection` reads the whole batch, the policy and each sequence's last `Choice`. It decides whether the
   sequence is dense, reuses a choice or makes a fresh one. It writes a `SequencePlan` for each, the header of its
   `Choice`, the selected batch's entries, and the extents of the launches below.
2. `scores.estimate_pages` reads the queries and the anchor of every full page, and writes a score for each query head
   and page. It first reads the keys of any page whose summaries are stale, and writes them afresh (`summaries.py`).
3. `selecting.select_pages` reads those scores and the recalled pages (`recall.py`), and writes each head group's
   candidates to the selected batch's columns.
4. `scores.rescore_pages` reads the queries and the candidates' int4 sketches, and overwrites the scores with each
   candidate's log-sum-exp.
5. `selecting.select_pages` reads the latest scores, or else the choice that is reused. It writes the final columns and
   page tables of the selected batch, the columns of the sequence's `Choice`, and the pages to recall next time.

Launches 3 and 4 are left out if the policy does not rescore, and 2 to 4 in a call that may only reuse a choice.
`choices.py` owns the memory in which a sequence's choices outlast a call.
"""
