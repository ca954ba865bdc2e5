"""`verl-lite report`: one self-contained HTML page from one or more run folders."""

from verl_lite.report.page import write_report

__all__ = ["write_report"]
