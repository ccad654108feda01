"""Reports on a host without acting on it: usage, metrics, and the web page. Only the page needs the package's
extra `observer`."""
