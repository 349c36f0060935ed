"""Tracing code whose sizes or control flow depend on data, as ops of fixed sizes. docs/ragged.md explains how."""
