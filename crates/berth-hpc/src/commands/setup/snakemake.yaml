# Snakemake's jobs as Berth's. It needs Snakemake 8 or later, and snakemake-executor-plugin-cluster-generic.
executor: cluster-generic
cluster-generic-submit-cmd: @SUBMIT@
cluster-generic-status-cmd: @STATUS@
cluster-generic-cancel-cmd: @CANCEL@
cluster-generic-cancel-nargs: 1000

# Jobs in Berth at once. Snakemake starts a process to check each of them in every round.
jobs: 500
max-status-checks-per-second: 100
seconds-between-status-checks: 2
# A file that was written on one node can take this long to appear on another.
latency-wait: 60
