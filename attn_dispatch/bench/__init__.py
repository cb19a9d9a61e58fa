"""Times attention(), each backend and the peers on a workloads file. Run by the command line."""
