"""Finding what is wrong with a corpus before a run does."""

from rangefetch.check.file import Options
from rangefetch.check.findings import Finding, Report, Severity
from rangefetch.check.run import check_corpus

__all__ = ["Finding", "Options", "Report", "Severity", "check_corpus"]
