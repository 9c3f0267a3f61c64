"""Logs to findings, and findings to words and a page. Nothing here imports torch."""
