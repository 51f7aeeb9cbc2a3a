"""Planning, the cluster, the Tune driver, the Train workers, the results writer and the command line."""
