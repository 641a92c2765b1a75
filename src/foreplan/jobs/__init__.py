"""One function per command: the work, then its report."""
