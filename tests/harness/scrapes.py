"""Reads a process's metrics as Prometheus would."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, service, path="/metrics"):
        self.text = service.get(path).raise_for_status().text
        self.families = list(text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def series(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def total(self, name, **labels) -> float:
        series = self.series(name, **labels)
        assert series, f"there is no {name}{labels}"
        return sum(sample.value for sample in series)
