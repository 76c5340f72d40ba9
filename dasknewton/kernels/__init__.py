"""Arithmetic on one block, without Dask.

A group of ensemble members is a leading axis of every weight block, activation and scalar. A single network has no
such axis, and each kernel broadcasts over it; shapes in docstrings leave it out.
"""
