"""A real Prometheus holds constructed series, of what the lab cannot record."""

from datetime import datetime

import numpy as np
import pytest
from constructed_series import HOUR, SCRAPE_S, START_S, Replica
from monitoring import Stored

from stallscope import InputError, analyse, compare, export
from stallscope.monitoring import fetching
from support import causes

pytestmark = pytest.mark.needs("prometheus")

FAULT = slice(HOUR, HOUR + 40)
CONTAINER = {"namespace": "chat", "pod": "qwen-0", "container": "vllm", "node": "gpu-1"}


def slowed(pod="qwen-0", seed=0, scrapes=3 * HOUR, **labels):
    replica = Replica(pod, scrapes, seed, labels)
    replica.slowness[FAULT] = 2
    return replica


def during(replica, normal, then):
    return np.where(replica.slowness > 1, then, normal)


def only(result, cause, scrapes=FAULT, within_s=2 * SCRAPE_S):
    (incident,) = result.incidents
    began_s = datetime.fromisoformat(incident.time).timestamp() - START_S
    assert incident.cause == cause
    assert began_s == pytest.approx(scrapes.start * SCRAPE_S, abs=within_s)
    assert began_s + incident.duration_s == pytest.approx(scrapes.stop * SCRAPE_S, abs=within_s)
    return incident


def test_daily_peaks_are_no_incident_and_no_proof_of_health(read):
    result = read(*(Replica(f"qwen-{n}", 30 * HOUR, n) for n in range(3)))
    assert (result.incidents, result.findings, result.assessment) == ((), (), "unknown")
    assert len(result.replicas) == 3


@pytest.mark.parametrize("hour", [6, 18])
def test_a_slower_engine_is_not_taken_for_more_traffic_at_the_peak_or_at_night(read, hour):
    replica, fault = Replica("qwen-0", 24 * HOUR), slice(hour * HOUR, hour * HOUR + 40)
    replica.slowness[fault] = 1.5 if hour == 6 else 1.8
    incident = only(read(replica), "slow-steps", fault, 4 * SCRAPE_S)
    assert "cost more" in incident.evidence


def test_more_traffic_is_not_taken_for_a_slower_engine(read):
    replica = Replica("qwen-0", 3 * HOUR)
    replica.rate[FAULT] = 16
    result = read(replica)
    incident = only(result, "queueing", within_s=4 * SCRAPE_S)
    assert "more work" in incident.evidence
    assert (result.assessment, causes(result)[0]) == ("slow", "queueing")


def test_a_span_that_is_slow_throughout_is_set_against_the_time_before(read):
    first_s, last_s = (START_S + SCRAPE_S * n for n in (FAULT.start + 4, FAULT.stop - 4))
    result = read(slowed(), start=first_s, end=last_s)
    only(result, "slow-steps", slice(FAULT.start + 4, FAULT.stop - 4))


def test_one_slow_replica_is_named_among_normal_ones(read):
    result = read(slowed(), Replica("qwen-1", 3 * HOUR, 1), Replica("qwen-2", 3 * HOUR, 2))
    assert only(result, "slow-replica").replica == result.findings[0].replica == "qwen-0"


def test_replicas_that_are_slow_together_are_one_incident(read):
    result = read(*(slowed(f"qwen-{n}", n) for n in range(3)))
    assert sorted(only(result, "slow-steps").replicas) == ["qwen-0", "qwen-1", "qwen-2"]


def test_a_replica_that_was_always_slow_is_found_by_the_others(read):
    replicas = [Replica(f"qwen-{n}", 3 * HOUR, n) for n in range(3)]
    replicas[2].slowness[:] = 1.7
    assert only(read(*replicas), "slow-replica", slice(0, 3 * HOUR)).replica == "qwen-2"


def test_traffic_that_goes_to_one_replica_is_the_routers_doing(read):
    replicas = [Replica(f"qwen-{n}", 3 * HOUR, n) for n in range(3)]
    for replica, rate in zip(replicas, (14, 1, 1), strict=True):
        replica.rate[FAULT] = rate
    assert only(read(*replicas), "uneven-routing", within_s=6 * SCRAPE_S).replica == "qwen-0"


def test_a_rollout_that_slows_every_pod_is_named_with_its_version(read):
    old = [Replica(f"qwen-7d9f8b6c54-bcd{n}f", 4 * HOUR, n, {"version": "0.26"}) for n in (2, 4)]
    new = [Replica(f"qwen-5c6b7d8f99-xwz{n}g", 4 * HOUR, n, {"version": "0.36"}) for n in (5, 6)]
    for before, after in zip(old, new, strict=True):
        before.absent[HOUR + 4 :], after.absent[:HOUR], after.slowness[:] = True, True, 1.7
    result = read(*old, *new)
    incident = only(result, "slow-steps", slice(HOUR, 4 * HOUR))
    assert "version from 0.26 to 0.36" in incident.culprit
    assert sorted(event.kind for event in result.events) == ["start", "start", "version", "version"]


def test_a_restart_is_an_event_and_its_counters_add_up(read):
    plain, restarted = Replica("qwen-0", HOUR), Replica("qwen-0", HOUR)
    restarted.restarts = [100]
    before, after = read(plain), read(restarted)
    assert (after.incidents, after.coverage.restarts) == ((), 1)
    assert after.stages[0].output_tokens == before.stages[0].output_tokens


@pytest.mark.parametrize("comes_back", [True, False])
def test_an_outage_is_an_incident(read, comes_back):
    replica, down = Replica("qwen-0", HOUR), slice(200, 220 if comes_back else HOUR)
    replica.down[down], replica.restarts = True, [220]
    result = read(replica)
    only(result, "server-down", down)
    assert result.assessment == "failing"


def test_scrapes_that_fail_while_the_server_works_are_none(read):
    series = list(Replica("qwen-0", HOUR).series())
    for one in series:
        one.values[100:120] = 0 if one.labels["__name__"] == "up" else np.nan
    assert read(*series).incidents == ()


def test_failing_requests_are_dated_and_counted(read):
    replica = Replica("qwen-0", 3 * HOUR)
    replica.failing[FAULT] = 0.25
    result = read(replica)
    assert only(result, "failed-requests").failed_requests == pytest.approx(700, rel=0.1)
    assert result.assessment == "failing"


def test_drafts_that_are_no_longer_accepted_are_named(read):
    replica = Replica("qwen-0", 3 * HOUR)
    replica.accepted[:], replica.accepted[FAULT] = 1.5, 0.1
    only(read(replica), "speculation-loss")


def test_an_engine_that_holds_requests_and_gives_no_token_is_an_incident(read):
    series = list(Replica("qwen-0", HOUR).series())
    for one in series:
        one.values[200:] = one.values[199]
    incident = only(read(*series), "unexplained", slice(200, HOUR))
    assert "no token" in incident.evidence


def gpu(replica, clock_mhz, busy, **labels):
    exporter = {"job": "dcgm", "instance": "10.1.0.1:9400", "gpu": "0"} | labels
    values = {"SM_CLOCK": clock_mhz, "GPU_UTIL": busy, "GPU_TEMP": during(replica, 60, 88)}
    return [replica.of_host(f"DCGM_FI_DEV_{n}", own, **exporter) for n, own in values.items()]


def throttling(replica, share, **labels):
    rates = {
        "usage_seconds": 1,
        "cfs_periods": 10,
        "cfs_throttled_periods": 10 * share,
        "cfs_throttled_seconds": 0.6 * share,
    }
    return [replica.of_host(f"container_cpu_{n}_total", r, **labels) for n, r in rates.items()]


def node(replica, busy_cpus, stolen=0, **labels):
    modes = {"user": busy_cpus, "steal": stolen, "idle": 8 - busy_cpus - stolen}
    return [
        replica.of_host("node_cpu_seconds_total", cpus / 2, cpu=cpu, mode=mode, **labels)
        for mode, cpus in modes.items()
        for cpu in "01"
    ]


POD = {"pod": "dcgm-x2b4c", "exported_pod": "qwen-0", "exported_namespace": "chat"}
HOSTS = {
    "a throttled GPU": ("gpu-throttled", lambda r: gpu(r, during(r, 1980, 900), 95, **POD)),
    "an idle GPU": ("slow-steps", lambda r: gpu(r, during(r, 1980, 345), during(r, 95, 0), **POD)),
    "a slightly lower clock": ("slow-steps", lambda r: gpu(r, during(r, 1980, 1750), 95, **POD)),
    "another pod's GPU": (
        "slow-steps",
        lambda r: gpu(r, during(r, 1980, 900), 95, **POD | {"exported_pod": "qwen-9"}),
    ),
    "a quota": ("cpu-quota", lambda r: throttling(r, during(r, 0, 0.9), **CONTAINER)),
    "a quota that always throttled": ("slow-steps", lambda r: throttling(r, 0.5, **CONTAINER)),
    "a quota in another namespace": (
        "slow-steps",
        lambda r: throttling(r, during(r, 0, 0.9), **CONTAINER | {"namespace": "test"}),
    ),
    "a full node": (
        "cpu-contention",
        lambda r: [*throttling(r, 0, **CONTAINER), *node(r, during(r, 2, 8), node="gpu-1")],
    ),
    "a busier node with room": (
        "slow-steps",
        lambda r: [*throttling(r, 0, **CONTAINER), *node(r, during(r, 2, 5), node="gpu-1")],
    ),
    "another full node": (
        "slow-steps",
        lambda r: [*throttling(r, 0, **CONTAINER), *node(r, during(r, 2, 8), node="gpu-2")],
    ),
    "a hypervisor": ("stolen", lambda r: node(r, 2, during(r, 0, 3), instance="10.0.0.0:9100")),
}


@pytest.mark.parametrize("case", HOSTS)
def test_a_host_is_blamed_only_if_it_is_the_replicas_and_changed_enough(read, case):
    cause, series = HOSTS[case]
    replica = slowed()
    only(read(replica, *series(replica)), cause)


def test_under_compose_the_exporters_are_joined_by_name_and_as_the_only_ones(read):
    replica = slowed(instance="vllm:8000")
    del replica.labels["pod"], replica.labels["namespace"]
    service = {"instance": "cadvisor:8080", "container_label_com_docker_compose_service": "vllm"}
    quota = throttling(replica, during(replica, 0, 0.9), **service, name="app-vllm-1")
    only(read(replica, *quota), "cpu-quota")
    clock = gpu(replica, during(replica, 1980, 900), 95, instance="dcgm:9400")
    only(read(replica, *clock), "gpu-throttled")


@pytest.mark.parametrize("prefix", ["vllm_", "ray_vllm_"])
def test_names_that_a_collector_changed_are_read(read, prefix):
    series = list(slowed().series())
    for one in series:
        one.labels["__name__"] = one.labels["__name__"].replace("vllm:", prefix)
    only(read(*series), "slow-steps")


def test_a_second_job_and_a_router_add_nothing(read):
    series = list(slowed().series())
    copies = [Stored(one.labels | {"job": "pods"}, one.time_s + 5, one.values) for one in series]
    router = {"job": "router", "instance": "10.9.9.9:80", "server": "http://10.0.0.0:8000"}
    gauge = Stored(router | {"__name__": "vllm:num_requests_running"}, *series[0][1:])
    alone, result = read(*series), read(*series, *copies, gauge)
    assert [one.name for one in result.replicas] == ["qwen-0"]
    assert result.stages[0].output_tokens == alone.stages[0].output_tokens


def test_match_chooses_replicas_and_its_value_stays_a_value(read):
    odd = 'a"} or up{x="\\ <b>.*'
    replicas = slowed(team=odd), Replica("qwen-1", 3 * HOUR, 1, {"team": "b"})
    assert [one.name for one in read(*replicas, match=[f"team={odd}"]).replicas] == ["qwen-0"]
    with pytest.raises(InputError, match=r"no series of an engine .* that fit --match"):
        read(*replicas, match={"team": ".*"})


def test_a_range_is_split_where_prometheus_refuses_it(read):
    whole = read(slowed(scrapes=48 * HOUR))
    in_pieces = read(slowed(scrapes=48 * HOUR), flags=["--query.max-samples=2000"])
    assert whole.step_s == SCRAPE_S
    assert only(whole, "slow-steps") == only(in_pieces, "slow-steps")


def test_a_longer_step_says_so_and_keeps_the_totals(read, monkeypatch):
    fine = read(slowed())
    monkeypatch.setattr(fetching, "_MOST_SAMPLES", 6000)
    coarse = read(slowed())
    assert coarse.step_s >= 4 * SCRAPE_S
    assert "shorter incidents may be missed" in coarse.warnings[0]
    only(coarse, "slow-steps", within_s=coarse.step_s + SCRAPE_S)
    assert coarse.stages[0].output_tokens == pytest.approx(fine.stages[0].output_tokens, rel=0.02)


def test_the_run_is_reported_exported_and_compared(read, tmp_path):
    result = read(slowed(), html=True)
    assert analyse(result.run) == result
    export(result.run, "markdown", out=tmp_path / "r.md")
    assert "slow-steps" in (tmp_path / "r.md").read_text()
    export(result.run, "csv", out=tmp_path / "tables")
    assert "slow-steps" in (tmp_path / "tables" / "incidents.csv").read_text()
    slow = compare(result.run, result.run, a_window="..55m", b_window="61m..69m", html=False)
    same = compare(result.run, result.run, a_window="30m..55m", b_window="80m..105m", html=False)
    assert slow.verdict == "slower"
    assert same.verdict != "slower"
