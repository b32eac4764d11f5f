"""Decides when an op's launches run: at once, later on a `Stream`, or on each replay of a `Graph`.

Ops and adapters import what they need from `dispatch`.
"""
