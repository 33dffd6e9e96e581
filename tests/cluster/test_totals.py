from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from firstword.cluster.messages import ReplicaStatus
from firstword.cluster.totals import Totals


def status(replica, number):
    registry = CollectorRegistry()
    Counter("replies", "", registry=registry).inc(number)
    Histogram("wait", "", buckets=[2], registry=registry).observe(number)
    Gauge("running", "", registry=registry).set(number)
    Gauge("filled_perc", "", registry=registry).set(number / 10)
    metrics = generate_latest(registry).decode()
    return ReplicaStatus(replica=replica, description=[], metrics=metrics, live={})


def scrape(totals, **numbers):
    text = totals.render([status(*each) for each in numbers.items()]).decode()
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    return {sample.name + sample.labels.get("le", ""): sample.value for sample in samples}


def test_counts_add_up_and_shares_average():
    seen = scrape(Totals("model"), a=1, b=3)
    assert (seen["replies_total"], seen["running"], seen["filled_perc"]) == (4, 4, 0.2)
    assert (seen["wait_bucket2.0"], seen["wait_count"], seen["wait_sum"]) == (1, 2, 4)


def test_a_counter_outlives_a_replica_and_does_not_count_it_twice():
    totals = Totals("model")
    scrape(totals, a=1, b=3)
    seen = scrape(totals, a=2)
    assert (seen["replies_total"], seen["running"], seen["firstword_replicas"]) == (5, 2, 1)
    assert scrape(totals, a=2, b=4)["replies_total"] == 6
