"""Sparse attention's first half: choosing the pages that attention will then be given."""
