"""The operator's Prometheus metrics. No label holds anything that a host chose."""

from prometheus_client import Counter, Gauge, Histogram

LEADER = Gauge("nodemesh_leader", "1 while this replica holds the Lease.")
AGENTS = Gauge("nodemesh_agents_connected", "Agents with an open connection.")
STREAMS = Gauge("nodemesh_streams_open", "Open streams, such as those of `nodemesh exec`.")
REFUSALS = Counter(
    "nodemesh_gateway_refusals_total", "Requests that the gateway refused.", ["route"]
)
APPLIES = Counter("nodemesh_applies_total", "Attempts to apply a revision.", ["result"])
APPLY_SECONDS = Histogram(
    "nodemesh_apply_duration_seconds",
    "Time from sending a revision to its answer.",
    buckets=(0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60),
)
DRIFTS = Counter("nodemesh_drifts_total", "Times that a host had drifted.", ["repaired_by"])
STATUS_WRITES = Counter("nodemesh_status_writes_total", "Status writes.", ["kind"])
RECONCILE_ERRORS = Counter(
    "nodemesh_reconcile_errors_total", "Reconciliations that failed and were retried.", ["queue"]
)
CERTIFICATE_EXPIRY = Gauge(
    "nodemesh_certificate_expiry_timestamp_seconds", "When a certificate ends.", ["certificate"]
)

# Prometheus sees no increase in a series that begins at 1.
for _result in ("success", "failure"):
    APPLIES.labels(_result)
for _repairer in ("agent", "operator"):
    DRIFTS.labels(_repairer)
