"""Finding what is wrong with a corpus before a run does. Each format is one module in `formats/`."""

from rangefetch.check.findings import Finding, Report, Severity
from rangefetch.check.run import check_corpus, verify_corpus
from rangefetch.check.subject import Options

__all__ = ["Finding", "Options", "Report", "Severity", "check_corpus", "verify_corpus"]
