"""From labelled rows to a fitted `MCEKISS`. Start at `methods`, then read `default`."""
