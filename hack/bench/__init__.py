"""`make bench`: measure a controller from outside. docs/performance.md gives the method."""
