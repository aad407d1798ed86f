"""The report is one HTML page on one run or several. It holds all that it shows, and may load nothing else."""

from boundary_jax.analysis.report.writer import check_report, write_report

__all__ = ["check_report", "write_report"]
