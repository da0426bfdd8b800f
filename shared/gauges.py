"""Workers' statuses as Prometheus gauges, and back. docs/operating.md lists them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

PREFIX = "vllm:moepad_"
GAUGES = {
    "workers": "Workers in this deployment, over all DP engines.",
    "workers_answered": "Workers whose state these metrics hold.",
    "fix_state": "1 for a fix's state: installed, disabled, not-loaded or unrecognised.",
    "layers_mended": "Layers on which a fix took effect.",
    "dirty_padding_layers": "Layers whose padding was not zero at their latest load.",
    "clean_padding_layers": "Layers whose padding was read, and was zero.",
    "dummy_padding_layers": "Layers whose padding was not read, since their weights are random.",
    "guard_verdict": "1 for the verdict that was given before the weights loaded.",
    "dummy_weights": "1 while the weights are the random ones of `--load-format dummy`.",
    "padding_bytes": "Bytes of the routed experts' weights that are padding.",
}
READINGS = ("dirty", "clean", "dummy")
Sample = tuple[str, Mapping[str, str], float]
Worker = dict[str, Any]
Labels = frozenset[tuple[str, str]]
_WITHIN_A_SERVER = ("engine", "worker", "fix", "state", "verdict", "findings", "proof")


def merged(answers: Iterable[Worker]) -> list[Worker]:
    """Every worker's status, in rank order. A worker's own answer outranks what it last published
    to its peers."""
    answers = list(answers)
    every = [*(peer for answer in answers for peer in answer["peers"]), *answers]
    by_rank = {each["rank"]: {k: v for k, v in each.items() if k != "peers"} for each in every}
    return [by_rank[rank] for rank in sorted(by_rank)]


def readings(worker: Worker) -> dict[str, int]:
    """How many layers the zero-fill check found in each way."""
    counts = Counter(found.partition(":")[0] for found in worker["zero_fill"].values())
    return dict(worker.get("zero_fill_counts") or {name: counts[name] for name in READINGS})


def samples(workers: list[Worker], expected: int) -> Iterator[Sample]:
    yield "workers", {}, expected
    yield "workers_answered", {}, len(workers)
    for worker in workers:
        own = {"engine": str(worker["engine"]), "worker": str(worker["rank"])}
        for fix in worker["fixes"]:
            yield "fix_state", own | {"fix": fix["id"], "state": fix["hook"]}, 1
            yield "layers_mended", own | {"fix": fix["id"]}, fix["layers"]
        for name, count in readings(worker).items():
            yield f"{name}_padding_layers", own, count
        guard = worker["guard"]
        yield "guard_verdict", own | guard | {"findings": ",".join(guard["findings"])}, 1
        yield "dummy_weights", own, int(worker["dummy_weights"])
        yield "padding_bytes", own, worker["padding_bytes"]


def server_labels(labels: Mapping[str, str]) -> Labels:
    """Those that tell servers apart: the model's name, and whatever a proxy has added."""
    return frozenset(each for each in labels.items() if each[0] not in _WITHIN_A_SERVER)


def by_server(found: Iterable[Sample]) -> dict[tuple[Labels, int], list[Sample]]:
    """A series that comes again is another server's, under the same name."""
    servers: dict[tuple[Labels, int], list[Sample]] = {}
    times: Counter[object] = Counter()
    for name, labels, value in found:
        if value or name not in ("fix_state", "guard_verdict"):  # at 0, a state that has passed
            server = server_labels(labels)
            series = (server, name, labels.get("worker"), labels.get("fix"))
            servers.setdefault((server, times[series]), []).append((name, labels, value))
            times[series] += 1
    return servers


def workers_from(found: Iterable[Sample]) -> list[Worker]:
    """Server by server, without the layers' names and the log lines. Raises LookupError if a
    gauge is missing."""
    workers = []
    for own in by_server(found).values():
        tables: dict[int, dict[tuple[str, str], Sample]] = {}
        total = 0
        for name, labels, value in own:
            if name == "workers":
                total = int(value)
            elif "worker" in labels:
                table = tables.setdefault(int(labels["worker"]), {})
                table[name, labels.get("fix", "")] = (name, labels, value)
        workers += [_worker(rank, total, tables[rank]) for rank in sorted(tables)]
    return workers


def _worker(rank: int, total: int, table: Mapping[tuple[str, str], Sample]) -> Worker:
    guard = table["guard_verdict", ""][1]
    fixes = [
        {
            "id": fix_id,
            "hook": labels["state"],
            "problem": "",
            "layers": int(table["layers_mended", fix_id][2]),
            "effects": [],
        }
        for (name, fix_id), (_, labels, _) in table.items()
        if name == "fix_state"
    ]
    return {
        "rank": rank,
        "workers": total,
        "engine": int(guard["engine"]),
        "fixes": fixes,
        "zero_fill": {},
        "zero_fill_counts": {n: int(table[f"{n}_padding_layers", ""][2]) for n in READINGS},
        "padding_bytes": int(table["padding_bytes", ""][2]),
        "dummy_weights": table["dummy_weights", ""][2] != 0,
        "guard": {
            "verdict": guard["verdict"],
            "findings": list(filter(None, guard["findings"].split(","))),
            "proof": guard["proof"],
        },
    }
