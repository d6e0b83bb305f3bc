"""A real server's own count of what it did, read without the product's scraper."""

from prometheus_client.parser import text_string_to_metric_families

from stallscope.engines.address import parse_address


def counter(server, name):
    page = parse_address(server.url).get("/metrics", timeout_s=30).body.decode()
    samples = (s for family in text_string_to_metric_families(page) for s in family.samples)
    return sum(sample.value for sample in samples if sample.name == name)
