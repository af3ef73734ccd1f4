"""Emeritus beside other servers and bare engines, in one run. See docs/performance.md."""
